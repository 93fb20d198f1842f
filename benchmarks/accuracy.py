"""Test accuracy and training time of the command line's defaults, beside TF-IDF with an SVM.

The data folder holds trec/ and banking77/, each with train.csv and test.csv, and japanese_vowels/
with JapaneseVowels_TRAIN.ts and JapaneseVowels_TEST.ts. Times are of the whole `fit` command.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from lightning_ext.data import read_labelled_texts

ROOT = Path(__file__).parents[1]
MINILM = ["--config", ROOT / "examples/pretrained.yaml"]
FEATURES = ["--data=FeatureSequenceData"]
# Name: the data's folder, further arguments of `fit`, and the number of seeds.
RUNS = {
    "trec": ("trec", [], 5),
    "banking77": ("banking77", [], 1),
    "japanese_vowels": ("japanese_vowels", FEATURES, 5),
    "trec-minilm": ("trec", MINILM, 1),
    "banking77-minilm": ("banking77", MINILM, 1),
}


def lightning_ext(*arguments):
    command = [sys.executable, "-m", "lightning_ext", *arguments]
    subprocess.run([*command, "--trainer.devices=1"], cwd=ROOT, check=True, stdout=subprocess.PIPE)


def neural(folder, arguments, seed):
    if arguments is FEATURES:
        train = f"--data.train={folder / 'JapaneseVowels_TRAIN.ts'}"
        test = f"--data.test={folder / 'JapaneseVowels_TEST.ts'}"
    else:
        train = f"--data.train_file={folder / 'train.csv'}"
        test = f"--data.test_file={folder / 'test.csv'}"
    with tempfile.TemporaryDirectory() as logs:
        root, start = f"--trainer.default_root_dir={logs}", time.perf_counter()
        lightning_ext("fit", *arguments, train, root, f"--seed_everything={seed}")
        seconds = time.perf_counter() - start
        lightning_ext("test", f"--ckpt_path={next(Path(logs).rglob('best.ckpt'))}", test, root)
        last_line = (
            Path(logs, "lightning_logs/version_1/metrics.jsonl").read_text().splitlines()[-1]
        )
    return json.loads(last_line)["scalars"]["test/accuracy"], seconds


def tfidf(folder):
    train, test = (read_labelled_texts(folder / f"{part}.csv") for part in ("train", "test"))
    words_and_marks = r"\w+|[^\w\s]"  # the default drops one-letter words and punctuation
    features = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=words_and_marks)
    model = make_pipeline(features, LinearSVC())
    start = time.perf_counter()
    model.fit(*zip(*train, strict=True))
    seconds = time.perf_counter() - start
    return model.score(*zip(*test, strict=True)), seconds


def print_row(name, results):
    scores, seconds = zip(*results, strict=True)
    each = ", ".join(f"{100 * score:.1f}" for score in scores)
    mean = 100 * statistics.mean(scores)
    print(f"| {name} | {mean:.2f} | {each} | {max(seconds):.1f} s |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS)
    options = parser.parse_args()
    print("| Run | Accuracy, % | By seed | Longest training |\n|---|---|---|---|")
    for name in options.only:
        folder, arguments, seeds = RUNS[name]
        folder = options.data.resolve() / folder
        if not arguments:
            print_row(f"{name}, TF-IDF and SVM", [tfidf(folder)])
        print_row(name, [neural(folder, arguments, seed) for seed in range(seeds)])
