"""Arrays and tables on matplotlib's axes, for notebooks. matplotlib is imported on first use."""

from waylore.plots.tables import plot

__all__ = ["plot"]
