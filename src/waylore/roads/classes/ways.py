"""A map's streets with a row for each way, which is what carries a tag."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Array, Floats, Ints
from waylore.city import City
from waylore.city.reading import LAYER_SUFFIXES
from waylore.roads.labels import WAY_URL, stretches
from waylore.roads.streets import StreetNetwork


class StreetWays(NamedTuple):
    """The ways of a `StreetNetwork`."""

    piece: Ints
    """The longest piece of each way, which stands for it."""
    of_piece: Ints
    """Per piece: its way's row; -1 if it is not a street."""
    street: Ints
    stretches: Ints
    """How many stretches each has."""
    place_m: Floats  # [ways, 2]
    touching: Ints
    """[2, moves]: the pairs of ways that meet, in both orders."""
    turn_rad: Floats  # per move

    @classmethod
    def of(cls, streets: StreetNetwork) -> "StreetWays":
        graph, kept = streets.graph, np.flatnonzero(streets.kept)
        kept = kept[np.argsort(-graph.length_m[kept], kind="stable")]
        _, first, row = np.unique(streets.tags.way[kept], return_index=True, return_inverse=True)
        piece, of_piece = kept[first], np.full(graph.size, -1)
        of_piece[kept] = row
        stretch_starts = np.unique(stretches(streets.city)[kept], return_index=True)[1]
        pairs = of_piece[np.stack(streets.moves.pieces)]
        apart = pairs[0] != pairs[1]
        return cls(
            piece,
            of_piece,
            streets.street[piece],
            np.bincount(row[stretch_starts], minlength=len(piece)),
            np.column_stack([graph.east_m[piece], graph.north_m[piece]]),
            pairs[:, apart],
            streets.moves.angle_rad[apart],
        )

    def groups(self, *columns: Array) -> Ints:
        """Per way, a number from 0 for each combination of values in these columns of pieces."""
        table = pl.DataFrame([pl.Series(str(n), it[self.piece]) for n, it in enumerate(columns)])
        return table.select(pl.struct(pl.all()).rank("dense") - 1).to_series().cast(int).to_numpy()


def way_links(city: City) -> pl.Series:
    """Each piece's way on openstreetmap.org; null for a layer, whose ids may be its own."""
    is_extract = bool(city.source and city.source.path.suffix.lower() not in LAYER_SUFFIXES)
    link = WAY_URL + pl.col("way_id").cast(pl.String)
    return city.pieces.select(url=pl.when((pl.col("way_id") > 0) & is_extract).then(link))["url"]
