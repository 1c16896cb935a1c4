"""Round-number drives in Porto, where 0.001 degrees north is 111 m."""

from datetime import UTC, datetime

import numpy as np
import polars as pl

START = datetime(2024, 1, 15, 8, tzinfo=UTC).timestamp()


def drive(count=5, start_s=0, step_s=10, north=0, speed=0.001, **labels):
    """Fixes going north from `north` thousandths of a degree, with times in epoch seconds."""
    steps = np.arange(count)
    return pl.DataFrame(
        {
            "time": (START + start_s + steps * step_s).astype(np.int64),
            "lon": np.full(count, -8.61),
            "lat": np.round(41.1 + north / 1000 + steps * speed, 6),
        }
    ).with_columns(**{name: pl.lit(value) for name, value in labels.items()})


def assert_accounted(trips):
    assert trips.reading.rows_read == len(trips.lon) + sum(trips.reading.dropped.values())
    assert trips.offsets[-1] == len(trips.lon)
    assert trips.ids.n_unique() == len(trips)


def assert_same(trips, expected):
    assert trips.ids.cast(pl.String).to_list() == expected.ids.cast(pl.String).to_list()
    assert trips.offsets.tolist() == expected.offsets.tolist()
    for name in ("lon", "lat", "time", "departure"):
        np.testing.assert_allclose(getattr(trips, name), getattr(expected, name), 0, 1e-7)
    assert_accounted(trips)
