import pytest

from tests.report.reader import Reader


@pytest.fixture
def read(browser):
    """Opens a page. No test passes if its page made a request or logged anything."""
    readers = []

    def read(path, width=1280, link=""):
        readers.append(Reader(browser, path.as_uri(), width, link))
        return readers[-1]

    yield read
    for reader in readers:
        reader.page.close()
        assert reader.problems == []
