"""What people look at: the report, its pictures for Prefect's UI, and contact sheets."""

from shardmill.report.inputs import ReportInputs
from shardmill.report.page import render_report
from shardmill.report.sheets import class_chart, duplicates_sheet

__all__ = ["ReportInputs", "class_chart", "duplicates_sheet", "render_report"]
