"""Whatever other tables, text and pictures a run logged."""

import base64
import io
from pathlib import Path
from typing import Any

from lightning_ext._core import logged_keys
from lightning_ext.report._results import RESULT
from lightning_ext.report._summaries import Summaries
from lightning_ext.report._tables import table_of
from lightning_ext.report._text import shortened

_DRAWN_ELSEWHERE = {*logged_keys.FINDINGS, logged_keys.FLOW_LAYERS, logged_keys.FLOW_PICTURE}
_MOST_TEXTS = 5
_SAMPLE_CHARACTERS = 1_500_000


def samples(summaries: Summaries, folder: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the latest of each other picture, table and text, and the names with no room left."""
    shown, left_out, room = [], [], _SAMPLE_CHARACTERS
    kinds = {"image": summaries.images, "table": summaries.tables, "text": summaries.texts}
    for kind, named in kinds.items():
        for name, records in named.items():
            if name in _DRAWN_ELSEWHERE or (kind != "text" and RESULT.fullmatch(name)):
                continue
            content: Any
            if kind == "image":
                content = _picture(folder, records[-1]["file"])
            elif kind == "table":
                content = table_of(records[-1]["columns"], records[-1]["rows"])
            else:
                content = [(r["step"], shortened(r["text"], 5000)) for r in records[-_MOST_TEXTS:]]
            size = len(str(content)) * (4 if kind == "text" else 1)  # markup and escapes
            if content is None or size > room:
                left_out.append(name)
                continue
            room -= size
            shown.append({"name": name, "step": records[-1]["step"], kind: content})
    return shown, left_out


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
