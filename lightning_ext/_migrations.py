"""The version of each kind of file that the package writes, and how older ones are read.

Writers always write the current version. Each function here takes what any version has stored, and
returns it as the current one would have, so no other code knows that there were others.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lightning_ext._utils import keys
from lightning_ext._utils.errors import InputError

FileKind = Literal["checkpoint", "log", "batch", "export"]

VERSIONS: dict[FileKind, int] = {"checkpoint": 3, "log": 2, "batch": 1, "export": 1}
"""Each part of a checkpoint has the checkpoint's, since it can be saved and loaded alone."""

_OLD_DEFAULT_CNN = {"num_filters": 128, "kernel_sizes": [1, 2, 3, 4], "num_layers": 1, "dropout": 0}
_NAMES_A_NAN = re.compile(r"[^\n]*\b(nan|inf)\b", re.I)
# What differs between two incidents that are alike. The quoted line and its number do not.
_PARTICULARS = re.compile(r"(?m)^  (Batch|Saved): .*\n?|(?<=\s)(?<!line )-?\d[\d.e+-]*")


def stamp(kind: FileKind) -> dict[str, Any]:
    """Return the entry that gives a stored dictionary its version."""
    return {"format_version": VERSIONS[kind]}


def check_version(kind: FileKind, stored: object, what: str) -> None:
    """Refuse a dictionary that has no `stamp`, or that of a newer release."""
    found = stored.get("format_version") if isinstance(stored, Mapping) else None
    if not isinstance(found, int):
        raise InputError(f"{what} has no format version, so lightning-ext did not write it.")
    if found > VERSIONS[kind]:
        raise InputError(
            f"{what} has format version {found}, but this lightning-ext reads up to "
            f"{VERSIONS[kind]}. Upgrade lightning-ext to open it."
        )


def upgrade_section(section: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade a module's part of a checkpoint."""
    check_version("checkpoint", section, "The checkpoint")
    return {"description" if name == "blueprint" else name: v for name, v in section.items()}


def upgrade_loader_state(state: Mapping[str, int]) -> dict[str, int]:
    """Upgrade a training loader's state. In version 1, no order depended on accumulation."""
    check_version("checkpoint", state, "The loader's state")
    return {"window": 1, **state}


def upgrade_data_state(state: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Upgrade a DataModule's state. It took labels as they were typed, and blanks as unknown.

    Its split cannot be upgraded without the rows. It has ``rows``, a checksum of their labels.
    """
    check_version("checkpoint", state, what)
    if "labels" in state:
        return dict(state)
    split = state["split"]
    if split is None and state["seed"] is not None:  # it trained on all rows
        split = {"fraction": 0.1, "seed": 0, "rows": None}
    rules = {"exact": True, "blank_is_no": False}
    return {**state, "split": split, "labels": rules, "group_column": None}


def held_out_by_place(strata: Sequence[Hashable], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Return the validation rows of a split that has ``rows``, which drew them by their places."""
    codes: dict[Hashable, int] = {}
    classes = np.fromiter((codes.setdefault(s, len(codes)) for s in strata), np.int64, len(strata))
    sizes = np.bincount(classes)
    random = np.random.RandomState(seed % 2**32)

    shares = sizes * fraction
    quotas = np.minimum(shares.astype(np.int64), sizes - 1)
    wanted = max(round(len(strata) * fraction), int(fraction > 0))
    by_remainder = np.lexsort((random.random_sample(len(sizes)), quotas - shares))
    with_room = by_remainder[(quotas < sizes - 1)[by_remainder]]
    quotas[with_room[: max(wanted - quotas.sum(), 0)]] += 1

    order = np.lexsort((random.random_sample(len(strata)), classes))
    place_in_class = np.arange(len(strata)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    chosen = np.zeros(len(strata), dtype=np.bool_)
    chosen[order] = place_in_class < np.repeat(quotas, sizes)
    return chosen


def upgrade_description(
    stored: dict[str, Any],
    *,
    layout: str,
    exclusive: bool,
    has_default_encoder: bool,
    is_pretrained: bool,
    pooling: str | None,
    ngrams: bool | None,
) -> dict[str, Any]:
    """Upgrade a sequence model's description of itself.

    Before version 3 it held only the sizes, and a revision of the default layers: 2 if they knew
    how tokens are spelled. The rest followed from the model's arguments, by the rules below.
    """
    if "sizes" not in stored:
        check_version("checkpoint", stored, "The model's description")
        return stored
    sizes = stored["sizes"]
    tokens, is_second = sizes["vocab_size"], sizes.get("revision") == 2
    embedding = None if is_pretrained else "tokens" if tokens else "features"
    embedding = "spelled" if layout == "tagger" and is_second else embedding
    has_separator = stored["data"].get("tokenizer", {}).get("separator") is not None
    pairs = layout == "pooled" and embedding == "tokens" and has_separator
    is_default = layout == "pooled" and has_default_encoder
    has_ngrams = tokens and (is_default and not pairs if ngrams is None else ngrams)
    architecture = {
        "num_outputs": sizes["num_classes"],
        "vocab_size": tokens,
        "input_size": sizes["input_size"],
        "embedding": embedding,
        "embedding_dim": sizes["embedding_dim"],
        "cnn": _OLD_DEFAULT_CNN if has_default_encoder else None,
        "pooling": pooling,
        "pairs": pairs,
        "transitions": embedding == "spelled",
        "ngrams": ("tfidf" if is_second else "hashed") if has_ngrams else None,
        "num_features": sizes.get("num_features"),
        "network_share": stored.get("network_share") or 0.5,
        "tuned": is_default and is_second,
        "default_smoothing": 0.1 if is_default and exclusive else 0.0,
    }
    is_built = sizes["num_classes"] and (tokens or sizes["input_size"])
    return {
        "architecture": architecture if is_built else None,
        "data": stored["data"],
        "class_counts": stored.get("class_counts", []),
        "calibration": stored.get("calibration", {}),
    }


def upgrade_text_record(record: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a log's text. In version 1, only its words said what a check had found."""
    text: str = record["text"]
    if record["format_version"] > 1 or not record["name"].endswith(keys.FINDINGS):
        return record
    if text.startswith("Withdrawn"):
        return record | {"finding": {"withdraws": text.partition("\n")[2]}}
    if not record["name"].endswith(keys.INCIDENTS):
        return record
    kind = "non_finite" if _NAMES_A_NAN.match(text) else "spike"
    finding = {"kind": kind, "cause": _PARTICULARS.sub("", f"{text}\n")}
    return record | {"text": text.removeprefix("StepGuard: "), "finding": finding}


def upgrade_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the command's settings in a checkpoint, where ``lowercase=True`` was the default."""
    check_version("checkpoint", settings, "The checkpoint's settings")
    data = settings.get("data") or {}
    arguments = dict(data.get("init_args", {}))
    if settings["format_version"] < 3 and "TextClassificationData" in str(data.get("class_path")):
        arguments = {k: v for k, v in arguments.items() if (k, v) != ("lowercase", True)}
    return settings | {"data": data | {"init_args": arguments}}
