"""A synthetic run with something for every part of the page, written through the real writer."""

import html
import json
import re
from pathlib import Path

import numpy as np
import torch

from lightning_ext.report import write_report
from lightning_ext.writers import JSONLogger, writer_for
from tests.support.trainers import quiet_trainer

MARKUP = "<img src=x onerror=document.title='ran'><!--<script><b>x &amp; %{y} $x$"


def write_full_run(logger=None, text="plain", steps=40):
    """Write ``text`` wherever a user's own words can appear, and return the run's folder."""
    logger = logger or JSONLogger("runs")
    writer = writer_for(quiet_trainer(logger=logger))
    random = np.random.default_rng(0)
    logger.log_hyperparams({"width": 8, "note": text})
    for step in range(steps):
        loss = 2 / (1 + step) ** 0.5
        scalars = {"train/loss": loss * random.uniform(0.7, 1.3), "train/loss_avg": loss}
        writer.scalars(scalars | {"epoch": step // 10}, step=step)
        if step % 10 == 9:
            scalars = {"val/loss": loss + 0.1, "val/accuracy": step / steps, f"val/{text}": step}
            scalars |= {f"train/{text}": step + 1, "val/constant_accuracy": 0.4}
            scalars["train/learning_rate"] = 0.1 / step
            writer.scalars(scalars, step=step)
            names = [f"{kind}/{text}.weight" for kind in ("weights", "gradients")]
            names += [f"activations/{text}", "weights/head.weight"]
            writer.histograms({name: torch.randn(500) * step for name in names}, step=step)
    rows = [[text, 0.01, 0.1], ["cut", 0.0, 0.0], ["head", 0.1, 1.0]]
    writer.table("gradient_flow/layers", ["layer", "gradient_rms", "gradient_max"], rows, step=0)
    writer.text("gradient_flow/findings", f"No gradient reaches {text}.", step=0)
    last = {"step": steps - 1}
    rows = [["a", "a", 7], ["a", text, 3], [text, text, 5]]
    writer.table("test/confusion", ["label", "predicted", "count"], rows, **last)
    rows = [["a", 1.0, 0.7, 0.8235, 10], [text, 0.625, 1.0, 0.7692, 5]]
    writer.table("test/per_class", ["class", "precision", "recall", "f1", "support"], rows, **last)
    rows = [[f"An input with {text}", "a", text, 0.93]]
    writer.table("test/mistakes", ["input", "label", "predicted", "probability"], rows, **last)
    rows = [[0.55, 0.5, 2], [0.75, 0.6, 5], [0.95, 1.0, 8]]
    writer.table("test/reliability", ["confidence", "accuracy", "rows"], rows, **last)
    rows = [[0.5, 1.0, 0.8], [0.7, 0.867, 0.846], [0.9, 0.533, 1.0]]
    writer.table("test/coverage", ["confidence", "kept", "accuracy"], rows, **last)
    writer.scalar("test/accuracy", 0.8, **last)
    writer.image(f"picture {text}", torch.rand(3, 8, 8), **last)
    writer.text(f"text {text}", text, **last)
    writer.table(f"table {text}", [text], [[text]], **last)
    return Path(logger.log_dir)


def new_run(name="lightning_logs", **hyperparameters):
    """Return the writer and the folder of an empty run."""
    logger = JSONLogger(name=name)
    if hyperparameters:
        logger.log_hyperparams(hyperparameters)
    return writer_for(quiet_trainer(logger=logger)), Path(logger.log_dir)


def run_of(curves, name="lightning_logs", **hyperparameters):
    """Log each curve's values at the ends of epochs of ten steps, and return the folder."""
    writer, folder = new_run(name, **hyperparameters)
    for key, values in curves.items():
        for epoch, value in enumerate(values):
            writer.scalars({key: value, "epoch": epoch}, step=10 * epoch + 9)
    return folder


def write_classes(writer, count=77, stage="val"):
    """Class i has i + 1 right answers, and is twice taken for the next. Its name is long."""
    names = [f"a_long_beginning_of_{index}_that_is_the_same_in_all" for index in range(count)]
    pairs = list(zip(names, names[1:] + names[:1], strict=True))
    rows = [[name, name, index + 1] for index, name in enumerate(names)]
    rows += [[*pair, 2] for pair in pairs]
    writer.table(f"{stage}/confusion", ["label", "predicted", "count"], rows)
    rows = [[name, *[(index + 1) / (index + 3)] * 3, index + 3] for index, name in enumerate(names)]
    writer.table(
        f"{stage}/per_class", ["class", "precision", "recall", "f1", "support"], rows[::-1]
    )
    rows = [[f"Input number {index}", *pair, 0.9] for index, pair in enumerate(pairs)]
    writer.table(f"{stage}/mistakes", ["input", "label", "predicted", "probability"], rows)
    return names


def page_of(folder):
    return write_report(folder).read_text(encoding="utf-8")


def charts_of(page, kind):
    return [item for item in data_of(page)["items"] if item["type"] == kind]


def text_of(page):
    """Return the page's words, on one line."""
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", body_of(page))).split())


def table_in(page, name):
    """Return the rows of the table with this accessible name, the headers first."""
    table = re.search(f'(?s)aria-label="{name}">(.*?)</table>', page)[1]
    cells = (re.findall("(?s)<t[hd].*?>(.*?)</t[hd]>", row) for row in table.split("<tr")[1:])
    return [[html.unescape(re.sub("<[^>]+>", "", cell)) for cell in row] for row in cells]


def data_of(page):
    return json.loads(re.search('<script id="data".*?>(.*?)</script>', page)[1])


def body_of(page):
    return page[page.index("<body>") : page.index('<script id="data"')]


def sections_of(page):
    return re.findall('<section id="(.*?)"', body_of(page))
