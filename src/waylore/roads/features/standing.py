"""How much a piece matters to the network, and how that compares with the streets around it."""

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore.roads.features.continuity import Continuity
from waylore.roads.features.form import Columns, Form, extent_rank
from waylore.roads.features.streets import Streets, highest, total

_CELLS_M = (130, 520)
_ALONG_STEPS = {"near": 4, "far": 36}


def standing_columns(
    streets: Streets, continuity: Continuity, form: Form, amounts: dict[str, Floats]
) -> Columns:
    """Flows, and an `importance` made of them and of how far the street runs."""
    for name, amount in amounts.items():
        level = np.log(amount + 0.01)
        yield f"log_{name}", level
        wholes = streets.mean(level, continuity.stroke) + streets.mean(level, continuity.street)
        yield f"street_log_{name}", wholes / 2
    flows = {name: streets.rank(amount) for name, amount in amounts.items()}
    flow = streets.rank(np.sum([flows[name] for name in flows if "plain" not in name], axis=0))
    yield from flows.items()
    yield "flow", flow
    yield "way_flow", streets.mean(flow, streets.tags.way)
    groups = {"stroke": continuity.stroke, "street": continuity.street}
    summed = flow.copy()
    for name, group in groups.items():
        summed += streets.mean(flow, group) + extent_rank(streets, group) / 2
        yield f"{name}_flow", streets.mean(flow, group)
        yield f"{name}_top_flow", highest(flow, group)
        yield f"{name}_local_flow", streets.mean(flows["flow_1k"], group)
        yield f"{name}_through_flow", streets.mean(flows["trunk_flow_30k"], group)
    importance = streets.rank(summed)
    yield "importance", importance
    yield from _words(streets, continuity.street, streets.mean(flow, continuity.street))
    for name, group in groups.items():
        yield from ((f"{name}_{key}", value) for key, value in _met(streets, group, importance))
    yield from _along(streets, continuity, form, importance, flows["trunk_flow_30k"])
    yield from _around(streets, importance)


def _words(streets: Streets, street: Ints, street_flow: Floats) -> Columns:
    """What "Avenida", "Lane" or "EN 000" means here: how busy the city's streets so named are."""
    tags, length_m = streets.tags, streets.graph.length_m
    share = streets.kept * length_m / total(length_m, street)

    def lift(word: Ints) -> Floats:
        above = street_flow - 0.4
        others = (total(share * above, word) - above) / (total(share, word) + 2)
        return np.asarray(others * (word > 0)).round(4)

    yield "name_kind_rank", streets.rank(lift(tags.first_word) + lift(tags.last_word))
    busy = (total(share * street_flow, tags.ref_form) + 1.2) / (total(share, tags.ref_form) + 3)
    yield "ref_kind_rank", streets.rank(busy * (tags.ref > 0))


def _met(streets: Streets, group: Ints, importance: Floats) -> Columns:
    """The other streets that a group meets. Main roads end at main roads."""
    first, second = streets.moves.pieces
    leaves = group[first] != group[second]
    own, other, at = importance[first[leaves]], importance[second[leaves]], group[first[leaves]]
    best = np.zeros(group.max() + 1, np.float32)
    np.maximum.at(best, at, other)
    mains, wins, met = (
        np.bincount(at, chosen, len(best))[group] for chosen in (other > 0.8, own > other, None)
    )
    yield "best_met", best[group]
    yield "main_roads_met", np.log1p(mains)
    yield "lesser_met", (wins + 0.5) / (met + 1)


def _along(
    streets: Streets, continuity: Continuity, form: Form, importance: Floats, through: Floats
) -> Columns:
    """Means over the next few pieces along the street and over many, and what its ends lead to."""
    hundreds = streets.graph.length_m / 100
    shares = ("oneway", "dual", "off_ground", "named", "ref", "limit", "lanes", "stated_lanes")
    counts = ("signals", "square_junctions", "two_way_junctions")
    columns = {"importance": importance, "through_flow": through}
    columns |= {name: getattr(form, name) for name in shares}
    columns |= {name: getattr(form, name) * hundreds for name in counts}
    columns["link_length"] = np.log(total(hundreds, continuity.link))
    values = np.column_stack([column.astype(np.float32) for column in columns.values()])
    for label, steps in _ALONG_STEPS.items():
        values = continuity.spread(values, steps)
        for name, mean in zip(columns, values.T, strict=True):
            ranked = name in ("signals", "stated_lanes")
            yield f"{label}_{name}", streets.rank(mean.round(3)) if ranked else mean

    for name in ("importance", "ref", "limit"):
        best = np.zeros(2 * streets.graph.size, np.float32)
        onward = streets.mean(columns[name], continuity.stroke)[streets.moves.target >> 1]
        np.maximum.at(best, streets.moves.source, onward)
        yield f"lesser_end_{name}", np.minimum(best[::2], best[1::2])
        yield f"greater_end_{name}", np.maximum(best[::2], best[1::2])


def _around(streets: Streets, importance: Floats) -> Columns:
    """The piece against its district: the main street of a quiet one is tertiary all the same."""
    length_m = streets.graph.length_m * streets.kept
    for cell_m in _CELLS_M:
        values = np.column_stack([length_m, length_m * importance, length_m * importance**6])
        road_m, usual, top = _blurred(streets, values, cell_m).T
        road_m = np.maximum(road_m, 1e-9)
        yield f"density_rank_{cell_m}m", streets.rank(road_m)
        yield f"above_usual_{cell_m}m", importance - usual / road_m
        yield f"above_top_{cell_m}m", np.log1p(importance**6 / (top / road_m + 1e-3))


def _blurred(streets: Streets, values: Floats, cell_m: float) -> Floats:
    """Bell-weighted sums over the 5 by 5 cells around each piece. Empty cells cost nothing."""
    axes = streets.graph.east_m, streets.graph.north_m
    column, row = ((axis // cell_m).astype(np.int64) for axis in axes)
    cells, cell = np.unique((column << 32) + row, return_inverse=True)
    held = np.column_stack([np.bincount(cell, value) for value in values.T])
    sums = np.zeros_like(held)
    for east, north in np.ndindex(5, 5):
        wanted = cells + ((east - 2) << 32) + north - 2
        found = np.minimum(np.searchsorted(cells, wanted), len(cells) - 1)
        weight = np.exp(-((east - 2) ** 2 + (north - 2) ** 2) / 3)
        sums += held[found] * (weight * (cells[found] == wanted))[:, None]
    return np.asarray(sums[cell], float)
