import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torchmetrics.classification import MulticlassRecall

import lightning_ext as ext
from tests.support.entities import tagged_sentences
from tests.support.models import labelled_texts
from tests.support.trainers import ROOT, quiet_trainer

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", filter(code_of, PAGES), ids=lambda page: page.name)
def test_a_pages_code_runs(page, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["page.py"])
    Path("page.py").write_text(code_of(page), "utf-8")
    runpy.run_path("page.py", run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_table_of_keys_is_what_a_run_logs():
    class Model(ext.SequenceClassifier):
        def training_step(self, batch, batch_idx):
            share = torch.tensor(1.0 if batch_idx else torch.nan)
            outputs = super().training_step(batch, batch_idx)
            idle = self.head.bias.detach().sum() + self.experts[batch_idx % 2].bias.sum()
            factor = torch.nan if self.global_step == 17 else 1
            return outputs | {"share": share, "loss": outputs["loss"] * factor + idle}

    model = Model(metrics={"recall": ext.PerColumn(MulticlassRecall(3), ["all"])})
    model.experts = torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(2))
    model.forgotten = torch.nn.Linear(1, 1)
    callbacks = [
        ext.MovingAverageSummary(keys=["share"]),
        ext.HistogramSummary(9, activations=True, updates=True, statistics=["rms"]),
        ext.GradientFlowCheck(),
        ext.LossCheck(),
        ext.StepGuard(),
    ]
    logger, rows = ext.JSONLogger(), labelled_texts()
    trainer = quiet_trainer(
        logger=logger, callbacks=callbacks, log_every_n_steps=9, max_epochs=2, gradient_clip_val=1
    )
    data = ext.TextClassificationData(rows, test_file=rows, batch_size=4)
    with pytest.warns(UserWarning, match="forgotten|NaN"):
        trainer.fit(model, data)
    trainer.test(model, data, verbose=False)
    tagged = ext.TokenClassificationData(tagged_sentences(20))
    quiet_trainer(logger=logger).validate(ext.TokenClassifier(), tagged, verbose=False)

    logged = set()
    for file in Path(logger.log_dir).glob("*.jsonl"):
        for line in map(json.loads, file.read_text().splitlines()):
            logged |= {(name, "scalar") for name in line.get("scalars", ())}
            logged |= {(line["name"], line["kind"])} if "kind" in line else set()
    meanings = {
        "stage": "(val|test)",
        "metric": "recall",
        "column": "all",
        "key": "share",
        "statistic": "rms",
        "histogram": "(weights|gradients|activations|updates)/[^/]+",
        "parameter": f"({'|'.join(dict(model.named_parameters()))})",
        "module": f"({'|'.join(dict(model.named_modules()))})",
    }
    table = re.findall(r"^\| `(.+?)` \| (\w+) ", (ROOT / "docs/logged-keys.md").read_text(), re.M)
    matches = {}
    for key, kind in table:
        pattern = re.sub(r"<(\w+)>", lambda match: meanings[match[1]], key)
        matches[key] = {(n, k) for n, k in logged if k == kind and re.fullmatch(pattern, n)}
    assert [key for key, found in matches.items() if not found] == []
    assert logged == set().union(*matches.values())
