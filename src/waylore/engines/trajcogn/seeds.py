"""Road embeddings as the first values of the segment table."""

import numpy as np
import torch
from torch import Tensor

from waylore.city import City
from waylore.engines.common.state import KnownSegments
from waylore.roads.model import RoadModel

TABLE = "embedder.segment.weight"
_SIZE = 0.5


def segment_seeds(roads: RoadModel, city: City, known: KnownSegments, width: int) -> Tensor:
    """[known + 1, width], by a projection that is the same for every city."""
    table = roads.embed(city, geometry=False)
    vectors = torch.from_numpy(table.select(r"^e\d+$").to_numpy().astype(np.float32))
    mix = torch.randn(vectors.shape[1], width, generator=torch.Generator().manual_seed(0))
    ids = table["segment_id"].to_numpy()
    wanted, seeds = np.isin(ids, known.ids), torch.zeros(len(known) + 1, width)
    projected = (
        torch.nn.functional.normalize(vectors[torch.from_numpy(wanted)] - vectors.mean(0)) @ mix
    )
    seeds[np.searchsorted(known.ids, ids[wanted])] = _SIZE * projected
    return seeds
