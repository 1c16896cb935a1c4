"""Which other trips are most like this one."""

from waylore.tasks.similar.questions import Questions, Targets
from waylore.tasks.similar.task import Similar

__all__ = ["TASK", "Questions", "Targets"]

TASK = Similar()
