"""Rendering results as self-contained HTML pages. Nothing here fits a model."""
