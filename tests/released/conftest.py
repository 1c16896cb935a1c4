import tarfile

import pytest

import waylore as wl
from tests.released import cases
from waylore.workflows.demo.simulator import HELSINKI


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The unpacked archive, as the working directory and with its cache in use."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(cases.ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("WAYLORE_CACHE", str(folder / "cache"))
        yield folder


@pytest.fixture(scope="module")
def city(stored):
    return wl.read_city(HELSINKI)
