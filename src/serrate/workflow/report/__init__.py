"""A run's report: one HTML file that fetches nothing and runs no script."""

from serrate.workflow.report.page import write_report

__all__ = ["write_report"]
