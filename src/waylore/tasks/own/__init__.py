"""A task that a user defines in a TOML file. Only trajmllm answers one."""

from waylore.tasks.own.definition import SHIPPED, Definition, Field, read_definition
from waylore.tasks.own.task import OwnTask, Questions

__all__ = ["SHIPPED", "Definition", "Field", "OwnTask", "Questions", "read_definition"]
