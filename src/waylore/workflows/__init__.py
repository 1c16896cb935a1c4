"""Whole jobs that join models and reports: analyze, explain and the demo."""
