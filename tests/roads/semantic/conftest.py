import zlib

import numpy as np
import pytest

from tests import maps
from waylore.city import read_city
from waylore.roads.semantic import inputs


@pytest.fixture
def words(monkeypatch):
    """A text model that gives each text a random direction, and so needs no download."""

    def embed(texts, model):
        seeds = (zlib.crc32((model + text).encode()) for text in texts)
        vectors = np.array([np.random.default_rng(seed).normal(size=64) for seed in seeds], "f4")
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    monkeypatch.setattr(inputs, "embed_texts", embed)
    return embed


@pytest.fixture
def read(tmp_path):
    """A `maps.Map` as a city."""
    return lambda town, **options: read_city(town.write(tmp_path / "town.osm.pbf"), **options)


@pytest.fixture
def town(read):
    return read(maps.grid(8, 8, main_every=3, pois=True))
