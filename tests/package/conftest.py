"""Installs outside the checkout, made without a network from the packages that are at hand."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
from importlib.metadata import distribution, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def needed(lines, found, extras=()):
    """The distributions that these requirements bring in, by name."""
    for wanted in map(Requirement, lines or ()):
        if not wanted.marker or any(wanted.marker.evaluate({"extra": e}) for e in ("", *extras)):
            each = distribution(wanted.name)
            if each.name not in found or wanted.extras:
                found[each.name] = each
                needed(each.requires, found, wanted.extras)
    return found


class Install:
    """A new environment with the base dependencies, as links, and then what pip installs."""

    def __init__(self, folder, source, builder=()):
        self.folder, home = folder, folder / "my env"
        venv.create(home, symlinks=True)
        self.bin = home / "bin"
        site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
        for each in needed([*requires("waylore"), *builder], {}).values():
            for top in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(each.locate_file(top))
        pip = [sys.executable, "-m", "pip", "--python", self.bin / "python", "install"]
        run(*pip, "--no-index", "--no-build-isolation", source)
        # Numba knows compiled code by its source's hash, so the checkout's serves here.
        for file in (ROOT / "src").rglob("*.nb[ic]"):
            if (cache := site / file.parent.relative_to(ROOT / "src")).is_dir():
                shutil.copy(file, cache)

    def run(self, program, *arguments, code=0, **variables):
        command, env = [self.bin / program, *arguments], os.environ | variables
        env.pop("PYTHONPATH", None)
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done


@pytest.fixture(scope="package")
def repository(tmp_path_factory):
    """A repository with one commit: the working tree, but for what git ignores."""
    folder = tmp_path_factory.mktemp("git") / "waylore.git"
    env = {"PATH": os.environ["PATH"], "GIT_DIR": str(folder)}
    run("git", "init", "--bare", env=env)
    git = ["git", "--work-tree=.", "-c", "user.name=test", "-c", "user.email=test@invalid"]
    run(*git, "add", ".", cwd=ROOT, env=env)
    run(*git, "commit", "--message=All", cwd=ROOT, env=env)
    return folder


@pytest.fixture(scope="package")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=ROOT)
    [archive] = folder.iterdir()
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    return folder / archive.name.removesuffix(".tar.gz")


@pytest.fixture(scope="package")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=sdist)
    return next(folder.iterdir())


@pytest.fixture(scope="package")
def from_wheel(wheel, tmp_path_factory):
    return Install(tmp_path_factory.mktemp("from-wheel"), wheel)


@pytest.fixture(scope="package")
def from_git(repository, tmp_path_factory):
    source = f"waylore @ git+file://localhost{repository}"  # pip 23 insists on a host
    return Install(tmp_path_factory.mktemp("työ"), source, ["hatchling"])
