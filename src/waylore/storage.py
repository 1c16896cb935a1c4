"""Files and folders that are written whole or not at all, and the cache."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeAlias

import platformdirs

from waylore.errors import InputError, OutputError

PathLike: TypeAlias = str | os.PathLike[str]

Content: TypeAlias = Literal["matches", "an analysis", "a model"]

RECEIPT = ".waylore.json"
"""Marks a folder as Waylore's, and says what it holds and which files in it Waylore wrote."""


def as_path(path: object, what: str) -> Path:
    """A caller's path, with ~ expanded."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The {what} must be a path; got {type(path).__name__}.")
    return Path(path).expanduser()


def cache_folder() -> Path:
    """Where prepared maps are kept: `WAYLORE_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("WAYLORE_CACHE") or platformdirs.user_cache_dir("waylore"))


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def whole_file(path: PathLike) -> Iterator[Path]:
    """Yield a path to write to; the file takes the place of `path` only if the block succeeds."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise OutputError(f"{path} is a folder; name a file to write.")
    with _scratch_beside(target) as scratch:
        yield scratch / target.name
        (scratch / target.name).replace(target)


@contextmanager
def whole_folder(path: PathLike, content: Content) -> Iterator[Path]:
    """Yield a folder to fill; it takes the place of `path` only if the block succeeds.

    Only an empty folder or a like one of Waylore's is replaced. Files added to it are kept.
    """
    target = check_folder(path, content)
    with _scratch_beside(target) as scratch:
        staged = scratch / "new"
        staged.mkdir()
        yield staged
        receipt = {"content": content, "files": _files(staged)}
        (staged / RECEIPT).write_text(json.dumps(receipt), encoding="utf-8")
        if check_folder(path, content).exists():
            _keep_added_files(target, staged)
        try:
            if target.exists():
                target.rename(scratch / "old")
            staged.rename(target)
        except BaseException:
            if (scratch / "old").exists() and not target.exists():
                (scratch / "old").rename(target)
            raise


def check_folder(path: PathLike, content: Content) -> Path:
    """The full path of an output folder, or an error if Waylore may not replace what is there."""
    target = as_path(path, "output").resolve()
    if target.is_file():
        raise OutputError(f"{path} is a file; name a folder to write.")
    if Path.cwd().is_relative_to(target):
        raise OutputError(f"{path} is, or holds, the current folder; name a folder inside it.")
    if target.exists() and any(target.iterdir()):
        held, _ = _receipt(target)
        if held is None:
            raise OutputError(f"{path} holds files that Waylore did not write; name a new folder.")
        if held != content and (held, content) != ("matches", "an analysis"):  # which has them too
            raise OutputError(f"{path} holds {held}, which would be lost; name another folder.")
    return target


def _receipt(folder: Path) -> tuple[str | None, list[str]]:
    """What Waylore wrote in a folder, and the files; None if nothing shows that it wrote any."""
    try:
        receipt = json.loads((folder / RECEIPT).read_text(encoding="utf-8"))
        return receipt["content"], receipt["files"]
    except (FileNotFoundError, ValueError, KeyError):
        return None, []


@contextmanager
def _scratch_beside(target: Path) -> Iterator[Path]:
    """A temporary folder on the target's file system, from which a rename is atomic."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent)
    except OSError as error:
        raise OutputError(f"Cannot write {target}: {error.strerror}.") from error
    with scratch as name:
        yield Path(name)


def _files(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _keep_added_files(old: Path, new: Path) -> None:
    for name in set(_files(old)) - {RECEIPT, *_receipt(old)[1]}:
        if (new / name).exists():
            raise OutputError(f"{old / name} was not written by this command; move it first.")
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(old / name, new / name, follow_symlinks=False)
