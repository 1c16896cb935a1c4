"""Two plain descriptions of where a trip goes, which a trained embedding refines."""

import numpy as np
import torch

from waylore._core.arrays import Floats
from waylore.engines.trajcogn.examples import Ground
from waylore.tasks import Dataset
from waylore.tasks.tracks import along_routes, along_tracks
from waylore.trips import Trips

STAGES = 9
SKETCH = 192
_SAMPLES = 32
_STREET_M = 120.0
_CHUNK = 1_024


def stages(trips: Trips, ground: Ground) -> Floats:
    """[trips, STAGES, 2]: places at even shares of each trip's time, or else of its fixes."""
    counts = trips.fix_counts
    timed = trips.duration_s > 0
    rank = np.arange(len(trips.time)) - np.repeat(trips.offsets[:-1], counts)
    elapsed = trips.time - np.repeat(trips.at_start(trips.time), counts)
    clock = np.where(np.repeat(timed, counts), elapsed, rank)
    span = np.where(timed, trips.duration_s, np.maximum(counts - 1, 1))
    # The trips laid end to end, with a gap after each.
    start = 2.0 * np.arange(len(trips))
    clock = clock / np.repeat(span, counts) + np.repeat(start, counts)
    wanted = start[:, None] + np.linspace(0, 1, STAGES) * (counts > 1)[:, None]
    return ground.place(*(np.interp(wanted, clock, axis) for axis in (trips.lon, trips.lat)))


def sketches(data: Dataset, ground: Ground) -> Floats:
    """[trips, SKETCH] of length 1. The product of two is about the share of streets in common."""
    trip = np.repeat(np.arange(len(data)), _SAMPLES)
    share = np.tile((np.arange(_SAMPLES) + 0.5) / _SAMPLES, len(data))
    lon, lat = along_tracks(data.trips, trip, share)
    if data.map is not None:
        routes, routed = data.matched.routes, data.matched.whole[trip]
        along_m = (share * routes.length_m[trip])[routed]
        lon[routed], lat[routed] = along_routes(data.map, routes, trip[routed], along_m)
    # Frequencies in an even spiral with a normal law's density, for a bell-shaped likeness.
    number = torch.arange(SKETCH // 2)
    size = (-2 * torch.log((number + 0.5) / len(number))).sqrt() / _STREET_M
    frequency = torch.stack([(2.39996 * number).cos(), (2.39996 * number).sin()]) * size
    places, found = torch.from_numpy(ground.place(lon, lat)).view(len(data), _SAMPLES, 2), []
    for some in torch.split(places, _CHUNK):
        phase = some @ frequency
        found.append(torch.cat([phase.sin().sum(1), phase.cos().sum(1)], 1))
    return torch.nn.functional.normalize(torch.cat(found)).numpy()
