"""A synthetic run with something for every part of the page, written through the real writer."""

import json
import re
from pathlib import Path

import numpy as np
import torch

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
            scalars[f"train/{text}"] = step + 1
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
    writer.scalar("test/accuracy", 0.8, **last)
    writer.image(f"picture {text}", torch.rand(3, 8, 8), **last)
    writer.text(f"text {text}", text, **last)
    writer.table(f"table {text}", [text], [[text]], **last)
    return Path(logger.log_dir)


def data_of(page):
    return json.loads(re.search('<script id="data".*?>(.*?)</script>', page)[1])


def body_of(page):
    return page[page.index("<body>") : page.index('<script id="data"')]


def sections_of(page):
    return re.findall('<section id="(.*?)"', body_of(page))
