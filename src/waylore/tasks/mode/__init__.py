"""How a leg was travelled: on foot, by bike, bus, car or train, or by the user's own labels."""

from waylore.tasks.mode.task import TASK, Questions

__all__ = ["TASK", "Questions"]
