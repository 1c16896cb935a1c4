"""How large and how deep input may be. docs/limits.md states each limit."""

from pathlib import Path
from typing import NamedTuple

from waylore.errors import InputError


class Limit(NamedTuple):
    """The most that there may be of something, and what to do about more."""

    most: int
    of: str
    advice: str = "Check that it is the right file, and whole."

    def __str__(self) -> str:
        return f"{self.most:,} {self.of}"

    def check(self, amount: float, source: object) -> None:
        if amount > self.most:
            raise InputError(f"{source} is past the limit of {self}. {self.advice}")

    def read(self, path: Path) -> bytes:
        """A file that is parsed whole. A pipe has no size, so what is read is checked too."""
        self.check(path.stat().st_size, path)
        with path.open("rb") as file:
            content = file.read(self.most + 1)
        self.check(len(content), path)
        return content
