"""This process among those that a launcher, such as `accelerate launch`, started on one command."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


def count() -> int:
    """How many were started; 1 without a launcher."""
    return int(os.environ["WORLD_SIZE"]) if all(name in os.environ for name in _PLACE) else 1


def rank() -> int:
    """This one's number. 0 is the main process, which alone writes results and shows progress."""
    return int(os.environ["RANK"]) if count() > 1 else 0


@contextmanager
def alone() -> Iterator[None]:
    """Work as if there were no launcher, so that nothing waits for another process."""
    hidden = {name: os.environ.pop(name) for name in _PLACE if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
