"""What the command prints: our notices, and only those warnings that a user can act on."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from lightning_ext._core import for_terminal

_NOT_ACTIONABLE = (
    ".*does not have many workers",  # our batches are cut from one array: workers only slow that
    ".*is smaller than the logging interval",  # the interval counts across epochs
    ".*LeafSpec.* is deprecated",  # Lightning's own use of torch
    "You defined a `validation_step` but have no",  # the user has asked for no validation
    "Total length of `list` across ranks is zero",  # the same, with one of our DataModules
    "Using `DistributedSampler` with the dataloaders",  # repeated rows are left out of the scores
    "LightningCLI's args parameter",
    "Checkpoint directory .* exists and is not empty",  # a resumed run carries on in its folder
    "Experiment logs directory .* exists",
)
# Advertisements, and lists of the accelerators that were not found.
_CHATTY = ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.seed")


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """Print notices and warnings as plain lines, and put everything back afterwards."""
    ours, handler = logging.getLogger("lightning_ext"), logging.StreamHandler(sys.stdout)
    handler.setFormatter(_Plain())
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        for message in _NOT_ACTIONABLE:
            warnings.filterwarnings("ignore", message)
        warnings.simplefilter("ignore", DeprecationWarning)  # Lightning's own use of jsonargparse
        warnings.showwarning = _show_warning
        stack.callback(ours.setLevel, ours.level)
        stack.callback(ours.removeHandler, handler)
        ours.setLevel(logging.INFO)
        ours.addHandler(handler)
        for logger in map(logging.getLogger, _CHATTY):
            logger.addFilter(_above_info)
            stack.callback(logger.removeFilter, _above_info)
        yield


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return for_terminal(record.getMessage())


def _above_info(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {for_terminal(message)}", file=sys.stderr)
