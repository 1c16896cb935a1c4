import pytest

from tests.chat_server import ChatServer
from tests.roads.alignment import towns
from waylore.city import read_city
from waylore.language import ChatSettings


@pytest.fixture(scope="session")
def server():
    with ChatServer(towns.reader) as running:
        yield running


@pytest.fixture(scope="session")
def chat(server):
    return ChatSettings("reader", server.url)


@pytest.fixture(scope="session")
def town_file(tmp_path_factory):
    return towns.write_town(tmp_path_factory.mktemp("town") / "town.osm.pbf")


@pytest.fixture(scope="session")
def town(town_file):
    return read_city(town_file)
