"""Where a download goes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from waylore._io.files import PathLike, as_path, whole_file
from waylore.datasets.site import in_units
from waylore.errors import OutputError


class Target(NamedTuple):
    """A file to write. Only one that the user named may be replaced."""

    path: Path
    named: bool

    @classmethod
    def of(cls, output: PathLike | None, usual_name: str) -> "Target":
        """The named file, or the usual name in the named folder or the current one."""
        path = as_path("." if output is None else output, "output")
        if path.is_dir() or not (path.suffix or path.exists()):
            target = cls(path / usual_name, named=False)
        elif path.suffix.lower() == (suffix := Path(usual_name).suffix):
            target = cls(path, named=True)
        else:
            raise OutputError(f"Name a folder, or a file that ends in {suffix}; not {output}.")
        target._check_free()
        return target

    @contextmanager
    def staged(self, room_bytes: int) -> Iterator[Path]:
        """Yield a path to write to, in a folder of its own that has this much room."""
        with whole_file(self.path) as staged:
            if (free := shutil.disk_usage(staged.parent).free) < room_bytes:
                raise OutputError(
                    f"{self.path} needs {in_units(room_bytes)}, and its disk has {in_units(free)} "
                    "free. Make room, or write somewhere else."
                )
            yield staged
            self._check_free()  # minutes have passed

    def _check_free(self) -> None:
        if not self.named and os.path.lexists(self.path):
            raise OutputError(
                f"{self.path} is there already. To replace it, name it as the output (-o)."
            )
