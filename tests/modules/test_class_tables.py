import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from lightning_ext import JSONLogger, SequenceClassifier, TextClassificationData
from lightning_ext.encoders import BagEncoder
from lightning_ext.modules.tasks._multiclass import draw_confusion
from tests.support.models import labelled_texts
from tests.support.trainers import quiet_trainer


def test_tables_agree_with_scikit_learn_and_a_fit_draws_one_picture():
    rows = labelled_texts(90, seed=1)
    data = TextClassificationData(labelled_texts(), test_file=rows, batch_size=16)
    model, logger = SequenceClassifier(learning_rate=1e-6), JSONLogger()
    trainer = quiet_trainer(logger=logger, max_epochs=2, num_sanity_val_steps=1)
    trainer.fit(model, data)
    trainer.test(model, data, verbose=False)
    lines = list(map(json.loads, Path(logger.log_dir, "summaries.jsonl").read_text().splitlines()))
    tables = {line["name"]: line["rows"] for line in lines if line.get("kind") == "table"}
    images = [line["name"] for line in lines if line.get("kind") == "image"]
    assert images == ["val/confusion_matrix", "test/confusion_matrix"]

    texts, truth = zip(*rows, strict=True)
    answers = model.classify(texts)
    guessed, names = [answer.label for answer in answers], list(model.labels)
    matrix = sk.confusion_matrix(truth, guessed, labels=names)
    cells = [[names[i], names[j], matrix[i, j]] for i, j in zip(*matrix.nonzero(), strict=True)]
    assert tables["test/confusion"] == cells
    scores = sk.precision_recall_fscore_support(truth, guessed, labels=names, zero_division=0)
    assert [row[0] for row in tables["test/per_class"]] == names
    np.testing.assert_allclose(
        [r[1:] for r in tables["test/per_class"]], np.transpose(scores), 0, 1e-4
    )

    wrong = {(t, y, a.label): a.probability for (t, y), a in zip(rows, answers, strict=True)}
    wrong = {key: probability for key, probability in wrong.items() if key[1] != key[2]}
    mistakes = tables["test/mistakes"]
    assert len(mistakes) == 25
    assert [row[3] for row in mistakes] == sorted((row[3] for row in mistakes), reverse=True)
    assert mistakes[0][3] == pytest.approx(max(wrong.values()), abs=1e-4)
    for *key, probability in mistakes:
        assert probability == pytest.approx(wrong[tuple(key)], abs=1e-4)


@pytest.mark.parametrize(("classes", "shown"), [(2, 2), (77, 77), (300, 100)])
def test_the_picture_names_classes_without_overlap_or_cropping(classes, shown):
    counts = {(i, i): 9 for i in range(classes)} | {(classes - 1, 0): 4}
    figure = draw_confusion(counts, [f"$cost_{i}$ of a long-named class" for i in range(classes)])
    figure.draw_without_rendering()
    labels = figure.axes[0].get_yticklabels()
    boxes = [label.get_window_extent() for label in labels]
    assert len(labels) == shown
    assert f"_{classes - 1}$" in labels[-1].get_text()
    assert not boxes[0].overlaps(boxes[1])
    assert min(box.x0 for box in boxes) > 0


def test_validation_makes_nothing_of_the_size_of_classes_times_classes():
    classes, largest = 3000, []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            largest.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model = SequenceClassifier(BagEncoder(), vocab_size=9, num_classes=classes, embedding_dim=4)
    batch = (torch.randint(9, (32, 8)), torch.full((32,), 8)), torch.randint(classes, (32,))
    with Sizes():
        quiet_trainer().validate(model, DataLoader([batch] * 3, None), verbose=False)
    assert max(largest) == 3 * 32 * classes  # the logits that calibration is judged on
