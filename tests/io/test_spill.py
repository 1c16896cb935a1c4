import errno
import tempfile

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.trips.samples import assert_same
from waylore import OutputError, read_trips
from waylore._core import ragged
from waylore._io import spill
from waylore._io.cache import cache_folder
from waylore.trips import rows, stops
from waylore.trips.cleaning import assembly, tracks
from waylore.trips.readers import frames


def shrink(patch, held=16):
    patch.setattr(spill, "MAX_IN_MEMORY", held)
    patch.setattr(spill, "CHUNK_ITEMS", 7)
    for module in (rows, frames, assembly, tracks, stops):
        patch.setattr(module, "BATCH_ROWS", 40)


@given(st.lists(st.integers(0, 11), max_size=90), st.integers(1, 100))
def test_sorting_on_disk_is_a_stable_sort(keys, held):
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, held)
        on_disk = spill.Column.of(np.array_split(keys, 5), np.int32)
        places = spill.Column.of([np.arange(len(keys))], float)
        offsets = ragged.offsets_from(spill.bincount(on_disk, 12))
        (found,) = spill.sort_by(on_disk, offsets, [places])
    assert found.tolist() == np.argsort(keys, kind="stable").tolist()


def fleet(seed):
    """Vans' logs in one file by time, with pauses, a driver spelt two ways, and some left blank."""
    random, step = np.random.default_rng(seed), np.arange(60)
    vans = [
        pl.DataFrame(
            {
                "vehicle": f"van{van}",
                "driver": random.choice([f"D{van}", f"D{van}", f"d{van}", None], 60).tolist(),
                "trip_id": van * 10 + step // 20,
                "time": 1.7e9 + 10 * step + 9000 * (step // 20) + random.integers(5000),
                "lon": 24.9 + van / 10 + step / 1000,
                "lat": np.where(random.random(60) < 0.05, np.nan, 60.17),
                "mode": np.where(step % 20 < 12, "car", "walk"),
            }
        )
        for van in range(6)
    ]
    return pl.concat(vans).sort("time")


@pytest.mark.parametrize("left_out", [[], ["trip_id"], ["driver", "vehicle"]])
@given(seed=st.integers(0, 3))
def test_trips_held_on_disk_are_those_held_in_memory(left_out, seed):
    frame = fleet(seed).drop(left_out)
    expected = read_trips(frame)
    box, duration_s = expected.box, expected.duration_s
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        found = read_trips(frame)
        assert len(spill._maps)
        assert (found.box, found.duration_s.tolist()) == (box, duration_s.tolist())
    assert len(found) == 18
    assert_same(found, expected)
    assert found.reading == expected.reading
    assert found.fix_mode.to_list() == expected.fix_mode.to_list()
    assert not [path for path in cache_folder().iterdir() if path.is_file()]


def test_a_full_disk_is_named(monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    shrink(monkeypatch)
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(OutputError, match=r"No space left.*WAYLORE_CACHE"):
        read_trips(fleet(0))
