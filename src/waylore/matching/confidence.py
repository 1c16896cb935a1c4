"""The chance that a traversal was driven: a logistic model of the evidence for it.

`benchmarks/matching_confidence.py` fits the coefficients.
"""

import math
from typing import Any

import numpy as np

from waylore._core.arrays import Floats
from waylore._core.jit import lean_kernel
from waylore.matching.evidence import Evidence
from waylore.matching.margins import WIDEST_MARGIN_M

_TIE_M = 15.0
_MARGIN, _REMOTE, _STEP, _DETOUR, _SLOWNESS, _RESIDUAL, _LENGTH = range(7)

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
    _fill_inputs(evidence, _logarithms(evidence), found)
    return dict(zip(COEFFICIENTS, found.T, strict=True))


def traversal_confidence(evidence: Evidence) -> Floats:
    """The chance that each traversal was driven."""
    chance = np.empty(len(evidence.margin_m), np.float32)
    _rate(evidence, _logarithms(evidence), chance)
    return chance


def _logarithms(evidence: Evidence) -> Floats:
    """[7, traversals]. NumPy takes logarithms several times as fast as a kernel."""
    found = np.empty((7, len(evidence.margin_m)), np.float32)
    _fill_ratios(evidence, found)
    return np.asarray(np.log(found, out=found))


@lean_kernel
def _fill_ratios(evidence: Evidence, found: Floats) -> None:
    for row in range(found.shape[1]):
        seconds, free_flow_s = evidence.seconds[row], evidence.free_flow_s[row]
        if math.isnan(seconds):
            seconds = 1.5 * free_flow_s
        found[_MARGIN, row] = 1 + evidence.margin_m[row] * (1 / 20)
        found[_REMOTE, row] = 1 + evidence.nearest_fix_m[row] * (1 / 20)
        found[_STEP, row] = 1 + evidence.route_m[row] * (1 / 100)
        found[_DETOUR, row] = (evidence.route_m[row] + 50) / (evidence.straight_m[row] + 50)
        found[_SLOWNESS, row] = (seconds + 10) / (free_flow_s + 10)
        found[_RESIDUAL, row] = 1 + evidence.residual_m[row] * (1 / 10)
        found[_LENGTH, row] = 1 + evidence.length_m[row] * (1 / 20)


@lean_kernel
def _inputs(evidence: Evidence, logs: Floats, row: int) -> tuple[float, tuple[Any, ...]]:
    """A factor on the log odds, and the inputs in the order of `COEFFICIENTS`.

    The factor is from 0 to 1: a tie is an even chance, whatever else is known.
    """
    margin_m, zero = evidence.margin_m[row], np.float32(0)
    return margin_m / (margin_m + _TIE_M), (
        np.float32(1),
        logs[_MARGIN, row],
        np.float32(margin_m >= WIDEST_MARGIN_M),
        logs[_REMOTE, row],
        logs[_STEP, row],
        logs[_MARGIN, row] * logs[_STEP, row],
        logs[_DETOUR, row],
        max(logs[_SLOWNESS, row], zero),
        max(-logs[_SLOWNESS, row], zero),
        logs[_RESIDUAL, row],
        logs[_LENGTH, row],
        evidence.at_end[row],
        evidence.reverses[row],
        evidence.unusual[row],
        evidence.trip_unmatched[row],
        evidence.trip_reverses[row],
    )


@lean_kernel
def _fill_inputs(evidence: Evidence, logs: Floats, found: Floats) -> None:
    for row in range(len(found)):
        factor, inputs = _inputs(evidence, logs, row)
        for column in range(len(inputs)):
            found[row, column] = factor * inputs[column]


@lean_kernel
def _rate(evidence: Evidence, logs: Floats, chance: Floats) -> None:
    for row in range(len(chance)):
        (factor, inputs), logit = _inputs(evidence, logs, row), 0.0
        for column in range(len(_WEIGHTS)):
            logit += _WEIGHTS[column] * inputs[column]
        chance[row] = 1 / (1 + math.exp(-min(max(factor * logit, -12), 12)))
