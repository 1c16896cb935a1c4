"""A guess at each piece's traffic, from the shape of the network alone."""

import numpy as np

from waylore._core.arrays import Floats
from waylore.roads.features.continuity import Continuity
from waylore.roads.features.flow import betweenness
from waylore.roads.features.form import Form
from waylore.roads.features.streets import Streets, total


def measure_flows(streets: Streets, continuity: Continuity, form: Form) -> dict[str, Floats]:
    """Betweenness by distance alone; by a guess at speed; and with busy streets made faster.

    The last draws flow from parallel streets onto one, as a road authority does.
    """

    def both_ways(pace: Floats, reach: int, cover: int) -> Floats:
        flow = betweenness(streets, pace, reach, cover)
        return flow + np.where(form.dual, flow[continuity.twin], form.oneway * flow / 2)

    even, pace = np.ones(streets.graph.size), _pace(streets, continuity, form)
    flows = {
        "plain_flow_300": both_ways(even, 300, 30),
        "plain_flow_3k": both_ways(even, 3_000, 30),
        "flow_1k": both_ways(pace, 1_000, 30),
        "flow_5k": both_ways(pace, 5_000, 40),
        "flow_30k": both_ways(pace, 30_000, 50),
    }
    busy = streets.rank(streets.rank(flows["flow_5k"]) + streets.rank(flows["flow_30k"]))
    busy = (streets.mean(busy, continuity.stroke) + streets.mean(busy, continuity.street)) / 2
    return flows | {
        "trunk_flow_4k": both_ways(pace * (1.5 - busy**2), 4_000, 40),
        "trunk_flow_30k": both_ways(pace * (1.5 - busy**2), 30_000, 50),
    }


def weighed_by_traffic(streets: Streets, flows: dict[str, Floats]) -> Streets:
    """The same network, in whose ranks a quiet street counts for little.

    Or a suburb's cul-de-sacs would lift every other road of its city by a class.
    """
    shares = [flows[name] / (flows[name].mean() + 1e-9) for name in ("flow_5k", "flow_30k")]
    return streets._replace(weight=streets.weight * (np.sqrt(shares[0] + shares[1]) + 1e-3))


def _pace(streets: Streets, continuity: Continuity, form: Form) -> Floats:
    """The cost of a metre. The usual speed for the class would give the class away."""
    length_m = streets.graph.length_m
    street_m = total(length_m * np.where(form.dual, 0.5, 1), continuity.street)
    run_m = np.maximum(total(length_m, continuity.stroke), street_m).clip(200, 5000)
    speed = np.sqrt(form.limit.clip(20, 100) / 40) * form.lanes**0.25 * (run_m / 1000) ** 0.2
    speed *= (1 + 0.3 * form.ref) * (1 + 0.2 * form.dual)
    return np.asarray((1 + np.minimum(0.3 * streets.mean(form.bend, continuity.link), 0.6)) / speed)
