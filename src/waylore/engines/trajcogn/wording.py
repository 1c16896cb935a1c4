"""The words of the trajectory prompt."""

import numpy as np
import polars as pl
from scipy.spatial import KDTree

from waylore._core.arrays import Floats
from waylore._core.geometry import mercator
from waylore.city import City

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_POIS = 3
_POI_REACH_M = 1_000
"""Within the margin of any crop, so that a prompt does not depend on how the map was read."""
_LONGEST_NAME = 60

HEADS = (
    *(
        f"The trajectory happened on {day} at {hour} o'clock,"
        for day in _WEEKDAYS
        for hour in range(24)
    ),
    "The trajectory happened at an unknown time,",
)
"""By hour of the week."""

STARTS_NEAR, ENDS_NEAR, PASSES_THROUGH = " starts near:", " ends near:", " passes through"

PATTERN_WORDS = tuple(
    f" {word}"
    for word in (
        *("accelerate", "agile", "brake", "cautious", "constant", "cruise", "decelerate", "detour"),
        *("dynamic", "erratic", "fast", "glide", "leisurely", "overtake", "rapid", "reckless"),
        *("rough", "rushed", "slide", "slow", "sluggish", "smooth", "stationary", "steady"),
        *("stop", "straight", "swerve", "turn", "u-turn", "zigzag"),
    )
)
"""The descriptive anchors onto which movement is projected."""


def poi_phrases(city: City | None, lead: str, lon: Floats, lat: Floats) -> pl.Series:
    """For each place, the nearest named POIs with the first one's address; "" if there are none."""
    if city is None:
        return pl.repeat("", len(lon), eager=True)
    tree, pois = city.derived(_named_pois)
    distance, near = tree.query(np.column_stack(mercator(lon, lat)), _POIS)
    near[distance * np.cos(np.radians(lat))[:, None] > _POI_REACH_M] = tree.n
    names = [
        pois["name" if place else "addressed"].gather(near[:, place]) for place in range(_POIS)
    ]
    listed = pl.concat_str(names, separator=", ", ignore_nulls=True)
    phrase = pl.when(listed != "").then(f"{lead} " + listed + ",").otherwise(pl.lit(""))
    return pl.select(phrase).to_series()


def _named_pois(city: City) -> tuple[KDTree, pl.DataFrame]:
    """Their texts have one more row, of nulls, for a POI that is not there."""
    pois = city.pois.filter(pl.col("name").str.len_chars() > 0).sort("lon", "lat", "name")
    name, address = (pl.col(text).str.head(_LONGEST_NAME) for text in ("name", "address"))
    addressed = pl.concat_str(address.replace("", None), name, separator=" ", ignore_nulls=True)
    texts = pois.select(name, addressed=addressed)
    places = np.column_stack(mercator(pois["lon"].to_numpy(), pois["lat"].to_numpy()))
    return KDTree(places), pl.concat([texts, texts.clear(1)])
