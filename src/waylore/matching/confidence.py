"""The chance that a traversal was driven: a logistic model of the evidence for it.

`benchmarks/matching_confidence.py` fits the coefficients.
"""

import math

import numpy as np

from waylore._core.arrays import Floats
from waylore._core.jit import lean_kernel
from waylore.matching.evidence import Evidence
from waylore.matching.margins import WIDEST_MARGIN_M

_TIE_M = 15.0

COEFFICIENTS = {
    "intercept": 4.017,
    "margin": 1.223,
    "no rival": 1.279,
    "remote": -0.327,
    "step": -0.578,
    "margin and step": -0.16,
    "detour": -2.268,
    "slow": -0.656,
    "fast": -1.392,
    "residual": -1.189,
    "length": 0.303,
    "at end": -0.991,
    "reverses": -3.249,
    "unusual": -1.116,
    "trip unmatched": -2.573,
    "trip reverses": -2.636,
}
_WEIGHTS = np.array(list(COEFFICIENTS.values()))


def features(evidence: Evidence) -> dict[str, Floats]:
    """The model's inputs, by the names of their coefficients."""
    found = np.empty((len(evidence.margin_m), len(COEFFICIENTS)))
    _fill_inputs(evidence, found)
    return dict(zip(COEFFICIENTS, found.T, strict=True))


def traversal_confidence(evidence: Evidence) -> Floats:
    """The chance that each traversal was driven."""
    chance = np.empty(len(evidence.margin_m), np.float32)
    _rate(evidence, chance)
    return chance


@lean_kernel
def _inputs(evidence: Evidence, row: int) -> tuple[float, tuple[float, ...]]:
    """A factor on the log odds, and the inputs in the order of `COEFFICIENTS`.

    The factor is from 0 to 1: a tie is an even chance, whatever else is known.
    """
    margin_m, route_m = evidence.margin_m[row], evidence.route_m[row]
    seconds, free_flow_s = evidence.seconds[row], evidence.free_flow_s[row]
    if math.isnan(seconds):
        seconds = 1.5 * free_flow_s
    margin, step = math.log(1 + margin_m / 20), math.log(1 + route_m / 100)
    slowness = math.log((seconds + 10) / (free_flow_s + 10))
    return margin_m / (margin_m + _TIE_M), (
        1.0,
        margin,
        1.0 * (margin_m >= WIDEST_MARGIN_M),
        math.log(1 + evidence.nearest_fix_m[row] / 20),
        step,
        margin * step,
        math.log((route_m + 50) / (evidence.straight_m[row] + 50)),
        max(slowness, 0.0),
        max(-slowness, 0.0),
        math.log(1 + evidence.residual_m[row] / 10),
        math.log(1 + evidence.length_m[row] / 20),
        np.float64(evidence.at_end[row]),
        np.float64(evidence.reverses[row]),
        np.float64(evidence.unusual[row]),
        np.float64(evidence.trip_unmatched[row]),
        np.float64(evidence.trip_reverses[row]),
    )


@lean_kernel
def _fill_inputs(evidence: Evidence, found: Floats) -> None:
    for row in range(len(found)):
        factor, inputs = _inputs(evidence, row)
        for column in range(len(inputs)):
            found[row, column] = factor * inputs[column]


@lean_kernel
def _rate(evidence: Evidence, chance: Floats) -> None:
    for row in range(len(chance)):
        (factor, inputs), logit = _inputs(evidence, row), 0.0
        for column in range(len(_WEIGHTS)):
            logit += _WEIGHTS[column] * inputs[column]
        chance[row] = 1 / (1 + math.exp(-min(max(factor * logit, -12), 12)))
