"""Which standard-library package is a sentence from? Real text, with nothing to download.

Writes the packages' docstrings to a CSV file, trains on it as `lightning-ext fit` would, and
classifies a few new sentences.
"""

import argparse
import ast
import csv
import re
import sysconfig
from pathlib import Path

from lightning_ext import SequenceClassifier
from lightning_ext.cli import main

PACKAGES = ["asyncio", "email", "logging", "multiprocessing", "unittest", "xml"]
NEW_SENTENCES = [
    "Cancel the task and wait for the event loop to stop.",
    "Decode the attachment using the charset in its header.",
    "Send each record at this level to a rotating file handler.",
    "Fail the test unless the mock was called once.",
    "Return the first child element with a matching tag.",
]


def sentences(package):
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
        if "test" in path.parts[-3:-1]:
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                text = " ".join((ast.get_docstring(node) or "").split())
                yield from (s for s in re.split(r"(?<=\.) ", text) if 4 <= len(s.split()) <= 40)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for one epoch")
    quick = parser.parse_args().quick

    folder = Path("lightning_logs")
    folder.mkdir(exist_ok=True)
    rows = {sentence: package for package in PACKAGES for sentence in sentences(package)}
    with (folder / "docstrings.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("sentence", "package"), *rows.items()])

    main(["fit", f"--data.train_file={file.name}", *["--trainer.max_epochs=1"] * quick])

    checkpoint = max(folder.rglob("best.ckpt"), key=lambda path: path.stat().st_mtime)
    model = SequenceClassifier.load_from_checkpoint(checkpoint)
    print()
    for sentence, answer in zip(NEW_SENTENCES, model.classify(NEW_SENTENCES), strict=True):
        print(f"{answer.label:>15} {answer.probability:4.0%}  {sentence}")
