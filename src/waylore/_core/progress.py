"""What a long step tells the user, on standard error."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from tqdm import tqdm

from waylore._core import processes

Advance: TypeAlias = Callable[[float], object]

log = logging.getLogger("waylore")
"""Notes. The command line shows `info` and above; Python shows `warning` unless told otherwise."""


@contextmanager
def progress(label: str, total: float) -> Iterator[Advance]:
    """Show a bar with the time left once a step has run for two seconds; yields `advance(n)`."""
    with tqdm(
        desc=label,
        total=total,
        disable=processes.rank() > 0,
        delay=2,
        mininterval=0.2 if sys.stderr.isatty() else 15,
        maxinterval=60,
        smoothing=0,
        leave=False,
        position=None if sys.stderr.isatty() else 0,  # nested bars would put cursor codes in a log
        bar_format="{desc}: {percentage:3.0f}% |{bar:24}| {elapsed} gone, {remaining} left",
    ) as bar:
        yield lambda amount: bar.update(min(amount, total - bar.n))
