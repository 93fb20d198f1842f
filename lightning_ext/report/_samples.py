"""The classifiers' results, and whatever other tables, text and pictures a run logged."""

import base64
import io
from collections import Counter
from pathlib import Path
from typing import Any

from lightning_ext._core import logged_keys
from lightning_ext.report._curves import Chart
from lightning_ext.report._summaries import Record, Summaries

_STAGES = {logged_keys.TEST: "Test", logged_keys.VAL: "Validation"}
_RESULTS = (
    logged_keys.CONFUSION,
    logged_keys.PER_CLASS,
    logged_keys.MISTAKES,
    logged_keys.CONFUSION_PICTURE,
)
_DRAWN_ELSEWHERE = {
    *logged_keys.FINDINGS,
    logged_keys.FLOW_LAYERS,
    logged_keys.FLOW_PICTURE,
} | {f"{stage}/{name}" for stage in _STAGES for name in _RESULTS}
_MOST_CLASSES = 50
_MOST_ROWS = 200
_MOST_TEXTS = 5
_SAMPLE_CHARACTERS = 1_500_000


def results(summaries: Summaries, marked_step: int | None) -> list[dict[str, Any]]:
    """Return each stage's confusion matrix, scores by class and mistakes.

    Validation's are those of the marked checkpoint if it has any, as the headline figures are.
    """
    stages = []
    for stage, title in _STAGES.items():
        confusion, per_class, mistakes = (
            _at(
                summaries.tables.get(f"{stage}/{name}", []), marked_step if stage == "val" else None
            )
            for name in _RESULTS[:3]
        )
        if newest := confusion or per_class or mistakes:
            classes = [str(row[0]) for row in per_class["rows"]] if per_class else []
            stages.append(
                {
                    "title": title,
                    "step": newest["step"],
                    "confusion": confusion and _confusion_chart(confusion["rows"], classes),
                    "per_class": per_class and _table(per_class),
                    "mistakes": mistakes and _table(mistakes),
                }
            )
    return stages


def _at(tables: list[Record], step: int | None) -> Record | None:
    """Return the table of ``step``, or else the last one, unless it is empty."""
    matching = [table for table in tables if table["step"] == step] or tables
    return matching[-1] if matching and matching[-1]["rows"] else None


def _confusion_chart(rows: list[list[Any]], classes: list[str]) -> Chart:
    cells = {(str(label), str(predicted)): count for label, predicted, count in rows}
    totals: Counter[str] = Counter()
    errors: Counter[str] = Counter()
    for (label, predicted), count in cells.items():
        totals[label] += count
        if label != predicted:
            errors.update({label: count, predicted: count})
    classes = list(dict.fromkeys([*classes, *sorted({name for cell in cells for name in cell})]))
    worst = set(sorted(classes, key=lambda name: -errors[name])[:_MOST_CLASSES])
    shown = [name for name in classes if name in worst]
    return {
        "type": "confusion",
        "classes": shown,
        "hidden": len(classes) - len(shown),
        "counts": [[cells.get((label, predicted), 0) for predicted in shown] for label in shown],
        "totals": [totals[label] for label in shown],
    }


def samples(summaries: Summaries, folder: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the latest of each other picture, table and text, and the names with no room left."""
    shown, left_out, room = [], [], _SAMPLE_CHARACTERS
    kinds = {"image": summaries.images, "table": summaries.tables, "text": summaries.texts}
    for kind, named in kinds.items():
        for name, records in named.items():
            if name in _DRAWN_ELSEWHERE:
                continue
            content: Any
            if kind == "image":
                content = _picture(folder, records[-1]["file"])
            elif kind == "table":
                content = _table(records[-1])
            else:
                content = [(r["step"], shortened(r["text"], 5000)) for r in records[-_MOST_TEXTS:]]
            size = len(str(content)) * (1 if kind == "image" else 4)  # markup and escapes
            if content is None or size > room:
                left_out.append(name)
                continue
            room -= size
            shown.append({"name": name, "step": records[-1]["step"], kind: content})
    return shown, left_out


def shortened(text: str, most: int) -> str:
    """Return at most ``most`` characters, ending in an ellipsis if some were cut."""
    return text if len(text) <= most else text[: most - 1] + "…"


def _table(record: Record) -> dict[str, Any]:
    rows = [
        [shortened(cell, 600) if isinstance(cell, str) else cell for cell in row]
        for row in record["rows"][:_MOST_ROWS]
    ]
    return {"columns": record["columns"], "rows": rows, "hidden": len(record["rows"]) - len(rows)}


def _picture(folder: Path, file: str) -> str | None:
    from PIL import Image

    buffer = io.BytesIO()
    try:
        with Image.open(folder / "images" / Path(file).name) as picture:
            picture.thumbnail((1000, 1000))
            picture.save(buffer, "png")
            kind = "png"
            if buffer.tell() > 200_000:  # a photograph, then, rather than a drawing
                buffer, kind = io.BytesIO(), "jpeg"
                picture.convert("RGB").save(buffer, kind, quality=80)
    except OSError:  # not copied with the folder
        return None
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
