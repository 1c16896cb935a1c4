import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests import maps
from waylore._io.files import file_digest
from waylore.city import cache, read_city, reading
from waylore.city.osm import reader


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYLORE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "maps"


@pytest.fixture
def preparations(monkeypatch):
    calls, prepare = [], reader.prepare_osm
    monkeypatch.setattr(reader, "prepare_osm", lambda *args: calls.append(args) or prepare(*args))
    return calls


@pytest.fixture
def path(tmp_path):
    return maps.write_grid(tmp_path / "town.osm.pbf", signals=True, pois=True)


def test_the_key_is_content_and_profile(path, preparations):
    first = read_city(path)
    maps.assert_same_city(read_city(shutil.copy(path, path.with_name("copy.pbf"))), first)
    assert len(preparations) == 1
    assert read_city(path, profile="foot").profile == "foot"
    assert len(read_city(maps.write_grid(path, 2, 2))) == 8
    assert len(preparations) == 3


def test_damage_anywhere_in_an_entry_changes_nothing(path, folder):
    first = read_city(path)
    (entry,) = folder.iterdir()
    intact = entry.read_bytes()
    for at in np.linspace(0, len(intact) - 1, 12).astype(int):
        entry.write_bytes(intact[:at] + bytes([intact[at] ^ 0x55]) + intact[at + 1 :])
        maps.assert_same_city(read_city(path), first)
    entry.write_bytes(intact[:99])
    maps.assert_same_city(read_city(path), first)
    assert entry.stat().st_size == len(intact)


def test_an_unwritable_cache_does_not_stop_the_run(path, folder):
    folder.parent.write_text("a file where the folder should be")
    assert len(read_city(path)) == 80


def test_concurrent_runs_share_one_entry(path, folder):
    with ThreadPoolExecutor(3) as pool:
        assert [len(city) for city in pool.map(read_city, [path] * 3)] == [80] * 3
    assert len(list(folder.iterdir())) == 1


def test_similar_areas_share_an_entry_and_old_ones_are_evicted(
    tmp_path, folder, preparations, monkeypatch
):
    monkeypatch.setattr(reading, "WHOLE_BELOW_BYTES", 0)
    monkeypatch.setattr("waylore.city.osm.reader._AFFORDABLE_NODES", -1)
    path = maps.write_grid(tmp_path / "long.osm.pbf", 100, 2, 2_000)
    for east_m in (0, 50, 100):
        read_city(path, around=maps.trips_through([(east_m, 0)]))
    assert len(preparations) == 1
    for east_m in range(30_000, 200_000, 30_000):
        read_city(path, around=maps.trips_through([(east_m, 0)]))
    assert len(list(folder.iterdir())) == cache.MAX_AREAS


def test_its_size_is_bounded_and_other_files_are_left(path, folder, monkeypatch):
    read_city(path)
    (folder / "holiday-photos.zip").write_bytes(bytes(99_999))
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    read_city(path, profile="bike")
    assert len(list(folder.iterdir())) == 2
    assert (folder / "holiday-photos.zip").exists()


def test_a_large_files_digest_is_remembered_until_it_changes(path, monkeypatch):
    monkeypatch.setattr(cache, "REMEMBER_DIGEST_FROM_BYTES", 0)
    reads = []
    monkeypatch.setattr(cache, "file_digest", lambda file: reads.append(file) or file_digest(file))
    assert cache.digest(path) == cache.digest(path) == file_digest(path)
    assert len(reads) == 1
    assert cache.digest(maps.write_grid(path, 2, 2)) == file_digest(path)


def test_a_second_area_is_prepared_with_a_margin_for_later_ones(
    tmp_path, folder, preparations, monkeypatch
):
    monkeypatch.setattr(reading, "WHOLE_BELOW_BYTES", 0)
    monkeypatch.setattr("waylore.city.osm.extract._SAMPLED_NODES", 1)
    monkeypatch.setattr("waylore.city.osm.reader._AFFORDABLE_NODES", 100)
    path = maps.write_grid(tmp_path / "long.osm.pbf", 200, 2, 2_000)
    for east_m in range(10_000, 70_000, 10_000):
        city = read_city(path, around=maps.trips_through([(east_m, 0)]))
    assert len(preparations) == 2
    read_city(path, around=maps.trips_through([(390_000, 0)]))
    assert len(preparations) == 3
    monkeypatch.setenv("WAYLORE_CACHE", str(tmp_path / "empty"))
    maps.assert_same_city(city, read_city(path, around=maps.trips_through([(east_m, 0)])))
