"""Self-contained HTML pages: the report of one run, and the comparison of several."""

from lightning_ext.report._pages import compare_runs, write_report

__all__ = ["compare_runs", "write_report"]
