"""Send scalars, histograms, images, text and tables to all of a Trainer's loggers at once."""

# Importing an adapter is what registers it. None of them imports its SDK before it writes.
from lightning_ext.writers import _comet, _folder, _mlflow, _tensorboard, _wandb  # noqa: F401
from lightning_ext.writers._adapter import LoggerAdapter
from lightning_ext.writers._json_logger import JSONLogger
from lightning_ext.writers._writer import Writer, writer_for

__all__ = ["JSONLogger", "LoggerAdapter", "Writer", "writer_for"]
