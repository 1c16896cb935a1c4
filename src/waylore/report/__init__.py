"""Results to one HTML file."""

from waylore.report.page import Section, render_report

__all__ = ["Section", "render_report"]
