"""Put together the report of one run."""

import numpy as np

from lightning_ext.report._curves import metric_charts
from lightning_ext.report._findings import reported
from lightning_ext.report._headline import progress, short_path, subject, tiles, used_settings
from lightning_ext.report._html import render
from lightning_ext.report._layers import flow_chart, layer_charts
from lightning_ext.report._results import results
from lightning_ext.report._run import Run
from lightning_ext.report._samples import samples
from lightning_ext.report._settings import folded
from lightning_ext.report._verdict import judge

_POINTS_IN_ALL = 150_000
_MOST_EPOCHS = 10_000


def report_page(run: Run) -> str:
    """Return the page as HTML."""
    points = int(np.clip(_POINTS_IN_ALL // max(len(run.scalars), 1), 8, 1500))
    loss, rates, metrics = metric_charts(run, points)
    if (verdict := judge(run)) and verdict.mark and loss:
        loss["marks"].append(verdict.mark)
    shown, left_out = samples(run.summaries, run.folder)
    settings, defaults = folded(run.settings)
    spans, started = run.epochs.spans, run.started()
    return render(
        "report.html",
        {"epochs": spans[:: len(spans) // _MOST_EPOCHS + 1]},
        title=f"{subject(run)}, {started.day} {started:%b %Y}",
        subtitle=f"{short_path(run)} · started {started:%H:%M} · {progress(run)}",
        run=run,
        when=run.epochs.when,
        verdict=verdict,
        tiles=tiles(run),
        findings=reported(run),
        noticed=sorted((onsets[0].noticed, name) for name, onsets in run.faults.onsets.items()),
        loss=loss,
        used=used_settings(run),
        rates=rates,
        metrics=metrics,
        results=results(run),
        flow=flow_chart(run.summaries),
        layers=layer_charts(run, points),
        samples=shown,
        left_out=left_out,
        settings=settings,
        defaults=defaults,
    )
