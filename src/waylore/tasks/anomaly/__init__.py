"""How odd a trip is, where, and why."""

from waylore.tasks.anomaly.task import Anomaly

__all__ = ["TASK"]

TASK = Anomaly()
