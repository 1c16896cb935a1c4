"""Odd trips, found from physics and the map: detours, and faults of the receiver."""

from waylore.engines.classic.anomaly.model import AnomalyModel

MODEL = AnomalyModel
