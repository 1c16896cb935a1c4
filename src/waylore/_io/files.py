"""Files and folders that are written whole or not at all."""

import errno
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Literal, TypeAlias

from waylore._io import scratch
from waylore.errors import InputError, OutputError, WayloreError

PathLike: TypeAlias = str | os.PathLike[str]

Content: TypeAlias = Literal["matches", "an analysis", "a model"]

RECEIPT = ".waylore.json"
"""Marks a folder as Waylore's, and says what it holds and which files in it Waylore wrote."""

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def as_path(path: object, what: str) -> Path:
    """A caller's path, with ~ expanded."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The {what} must be a path; got {type(path).__name__}.")
    return Path(path).expanduser()


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def whole_file(path: PathLike) -> Iterator[Path]:
    """Yield a path to write to; the file takes the place of `path` only if the block succeeds."""
    with _staged_file(path) as (staged, target):
        yield staged
        _settle(staged)
        with suppress(OSError):  # a file that was private stays so
            shutil.copymode(target, staged)
        staged.replace(target)


@contextmanager
def whole_files(path: PathLike) -> Iterator[Path]:
    """As `whole_file`, with any other files written beside that one. An empty one is a removal.

    No system moves several files at once, so `path` goes first and comes back last.
    """
    with _staged_file(path) as (staged, target):
        yield staged
        _settle(*(files := list(staged.parent.iterdir())))
        (os.replace if files == [staged] else scratch.move_in_steps)(staged, target)


@contextmanager
def whole_folder(path: PathLike, content: Content) -> Iterator[Path]:
    """Yield a folder to fill; it takes the place of `path` only if the block succeeds.

    Only an empty folder or a like one of Waylore's is replaced. Files added to it are kept.
    """
    target = check_folder(path, content)
    with _staged(target) as staged:
        staged.mkdir()
        yield staged
        receipt = {"content": content, "files": _files(staged)}
        (staged / RECEIPT).write_text(json.dumps(receipt), encoding="utf-8")
        _keep_added_files(check_folder(path, content), staged)
        _settle(staged, *staged.rglob("*"))
        scratch.move_folder(staged, target)


def temporary_file(name: str) -> AbstractContextManager[Path]:
    """A path among the system's temporary files. After a kill, the next run removes it."""
    return _staged(Path(tempfile.gettempdir(), name))


def check_folder(path: PathLike, content: Content) -> Path:
    """The full path of an output folder, or an error if Waylore may not replace what is there."""
    target = as_path(path, "output").resolve()
    scratch.sweep(target.parent)
    if target.is_file():
        raise OutputError(f"{path} is a file; name a folder to write.")
    if Path.cwd().is_relative_to(target):
        raise OutputError(f"{path} is, or holds, the current folder; name a folder inside it.")
    if os.path.ismount(target):
        raise OutputError(f"{path} is a disk or volume of its own; name a folder inside it.")
    if target.exists() and any(target.iterdir()):
        held, _ = _receipt(target)
        if held is None:
            raise OutputError(f"{path} holds files that Waylore did not write; name a new folder.")
        if held != content and (held, content) != ("matches", "an analysis"):  # which has them too
            raise OutputError(f"{path} holds {held}, which would be lost; name another folder.")
    return target


def own_files(files: list[Path]) -> set[Path]:
    """The files that Waylore wrote in any output folder that holds one of these."""
    folders = {
        above for folder in {path.parent for path in files} for above in (folder, *folder.parents)
    }
    marked = (folder for folder in folders if os.access(folder / RECEIPT, os.R_OK))
    return {folder / name for folder in marked for name in _receipt(folder)[1]}


def _receipt(folder: Path) -> tuple[str | None, list[str]]:
    """What Waylore wrote in a folder, and the files; None if nothing shows that it wrote any."""
    try:
        receipt = json.loads((folder / RECEIPT).read_text(encoding="utf-8"))
        return receipt["content"], receipt["files"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None, []


@contextmanager
def _staged_file(path: PathLike) -> Iterator[tuple[Path, Path]]:
    target = Path(path).expanduser().resolve()
    if os.path.isdir(target):  # noqa: PTH112 (`is_dir` raises where it may not look)
        raise OutputError(f"{path} is a folder; name a file to write.")
    with _staged(target) as staged:
        yield staged, target


@contextmanager
def _staged(target: Path) -> Iterator[Path]:
    """Yield a path from which to move to the target. Any failure to write is an OutputError."""
    begun = False
    try:
        with scratch.staging(target.parent) as folder:
            begun = True
            try:
                yield folder / target.name
            except Exception as error:
                # Each library has its own error for a full disk, and few say that this is why.
                if not isinstance(error, WayloreError):
                    _check_room(folder, 1 << 20)  # SQLite frees what it had begun
                raise
        scratch.sync(target.parent)
    except Exception as error:
        if not isinstance(error, WayloreError) and (reason := _fault(error, begun)):
            raise OutputError(scratch.final_names(f"Cannot write {target}: {reason}.")) from error
        raise


def _fault(error: Exception, begun: bool) -> str | None:
    """The system's words, if an error is about the output and not about the work that fills it."""
    for reason in (*map(os.strerror, _NO_ROOM), "disk is full"):  # the last is SQLite's
        if reason in str(error):
            return f"{reason}. Make room, or write somewhere else"
    if isinstance(error, OSError):
        name = str(error.filename)
        if not begun or scratch.final_names(name) != name:
            return error.strerror
    return None


def _settle(*staged: Path) -> None:
    """Make sure that finished files are whole and on the disk. GDAL hides some short writes."""
    _check_room(staged[0].parent, 4096)
    scratch.sync(*(path for path in staged if not path.is_symlink()))


def _check_room(folder: Path, spare_bytes: int) -> None:
    """Raise the system's own error if a write in this scratch folder could have been cut short."""
    if sys.platform != "win32":
        import resource

        most = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if most != resource.RLIM_INFINITY and any(
            path.lstat().st_size >= most for path in folder.rglob("*") if not path.is_dir()
        ):
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    (folder.parent / "probe").write_bytes(os.urandom(spare_bytes))  # zeros may take no room


def _files(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _added_files(folder: Path) -> set[str]:
    """What Waylore did not write. If another run replaces the folder meanwhile, look again."""
    while folder.exists():
        with suppress(FileNotFoundError):
            before, files = _receipt(folder), _files(folder)
            if before == _receipt(folder):
                return set(files) - {RECEIPT, *before[1]}
    return set()


def _keep_added_files(old: Path, new: Path) -> None:
    for name in _added_files(old):
        if (new / name).exists():
            raise OutputError(f"{old / name} was not written by this command; move it first.")
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(old / name, new / name, follow_symlinks=False)
