"""One self-contained HTML page from a run's folder."""

from lightning_ext.report._write import write_report

__all__ = ["write_report"]
