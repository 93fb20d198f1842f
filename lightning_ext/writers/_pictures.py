"""Turn a figure, an array or a tensor into one PNG file, so that all backends show the same."""

import io
import math
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightning_ext._utils.errors import InputError

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHANNELS = (1, 3, 4)


def to_png(name: str, picture: Any) -> bytes:
    """Return any picture that ``Writer.image`` takes as the content of a PNG file."""
    from PIL import Image

    if isinstance(picture, bytes) and picture.startswith(_PNG_SIGNATURE):
        return picture
    buffer = io.BytesIO()
    if isinstance(picture, Tensor | np.ndarray):
        Image.fromarray(_pixels(name, picture)).save(buffer, format="png")
    elif isinstance(picture, Image.Image):
        picture.convert("RGBA" if "A" in picture.mode else "RGB").save(buffer, format="png")
    elif hasattr(picture, "savefig"):
        _save_figure(name, picture, buffer)
    else:
        raise InputError(
            f"The image {name!r} is a {type(picture).__name__}, but must be a matplotlib Figure, "
            "a PIL image, a tensor, an array or the bytes of a PNG file."
        )
    return buffer.getvalue()


def _save_figure(name: str, figure: Any, buffer: io.BytesIO) -> None:
    """Save a figure, with one warning for the characters that its font lacks, and not one each."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        figure.savefig(buffer, format="png")
    others = [found for found in caught if not str(found.message).startswith("Glyph")]
    for found in others:
        warnings.warn_explicit(found.message, found.category, found.filename, found.lineno)
    if len(others) < len(caught):
        warnings.warn(
            f"The image {name!r} shows boxes for characters that matplotlib's font lacks. Set "
            "font.family in its rcParams to a font that has them.",
            stacklevel=2,
        )


def open_png(png: bytes) -> Any:
    """Return a PNG file's content as a PIL image."""
    from PIL import Image

    return Image.open(io.BytesIO(png))


def _pixels(name: str, picture: Tensor | NDArray[Any]) -> NDArray[np.uint8]:
    shape, from_torch = tuple(picture.shape), isinstance(picture, Tensor)
    if isinstance(picture, Tensor):
        picture = picture.detach().cpu()
        picture = (picture.float() if picture.is_floating_point() else picture).numpy()
    batch = picture.reshape((1,) * (4 - picture.ndim) + shape)
    first, last = (batch.shape[axis] in _CHANNELS for axis in (1, -1))
    if picture.ndim not in (2, 3, 4) or not picture.size or not (first or last):
        raise InputError(
            f"The image {name!r} has shape {shape}, but must be (height, width), "
            "(channels, height, width) or (height, width, channels) with 1, 3 or 4 channels, "
            "or a batch of the last two."
        )
    # Where both layouts fit, follow each library's custom.
    if first and (from_torch or picture.ndim == 2 or not last):
        batch = batch.transpose(0, 2, 3, 1)
    grid = _tile(_to_bytes(batch))
    return grid[..., 0] if grid.shape[-1] == 1 else grid


def _to_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Map floats' 0..1 or integers' 0..255 to bytes, and stretch values that do not fit."""
    white = 255 if values.dtype.kind in "iu" else 1
    values = values.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = 0.0, float(white)
    if finite.size and (finite.min() < low or finite.max() > high):
        low, high = finite.min(), finite.max()
    scaled = np.nan_to_num((values - low) / (high - low or 1.0)).clip(0, 1)
    pixels: NDArray[np.uint8] = np.rint(scaled * 255).astype(np.uint8)
    return pixels


def _tile(batch: NDArray[np.uint8]) -> NDArray[np.uint8]:
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    padded = np.pad(batch, [(0, rows * columns - count), (0, 0), (0, 0), (0, 0)])
    tiles = padded.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    return tiles.reshape(rows * height, columns * width, channels)
