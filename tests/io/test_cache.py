import os
import time

import pytest

from waylore._io.cache import evict, read_entry, write_entry


def test_a_damaged_or_missing_entry_is_a_miss(tmp_path):
    entry = tmp_path / "entry"
    assert read_entry(entry) is None
    assert write_entry(entry, b"content")
    assert read_entry(entry) == b"content"
    stored = entry.read_bytes()
    for damaged in (b"", stored[:-1], b"C" + stored[1:]):
        entry.write_bytes(damaged)
        assert read_entry(entry) is None
    assert not write_entry(entry / "inside a file", b"content")


@pytest.mark.parametrize(
    ("limits", "kept"),
    [
        ({}, "0123"),
        ({"max_bytes": 25}, "01"),
        ({"max_files": 3}, "012"),
        ({"max_age_s": 150}, "01"),
        ({"max_bytes": 0, "min_age_s": 50}, "0"),
        ({"max_files": 2, "keep": "3"}, "03"),
        ({"max_bytes": 0, "keep": "3"}, "3"),
    ],
)
def test_the_least_recently_used_entries_are_evicted(tmp_path, limits, kept):
    """Entry n has 10 bytes and is 100 n seconds old."""
    for number in range(4):
        (entry := tmp_path / str(number)).write_bytes(bytes(10))
        os.utime(entry, (time.time() - 100 * number,) * 2)
    (tmp_path / "other").write_bytes(bytes(100))
    evict(tmp_path, "[0-9]", **limits | {"keep": tmp_path / limits.get("keep", "none")})
    assert {path.name for path in tmp_path.iterdir()} == {*kept, "other"}
