"""The chance that a traversal was driven: a logistic model of the evidence for it.

`benchmarks/matching_confidence.py` fits the coefficients.
"""

import numpy as np

from waylore._core.arrays import Floats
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


def features(evidence: Evidence) -> dict[str, Floats]:
    """The model's inputs, by the names of their coefficients, before `decisiveness` scales them."""
    margin = np.log(1 + evidence.margin_m / 20)
    step = np.log(1 + evidence.route_m / 100)
    seconds = np.where(np.isnan(evidence.seconds), 1.5 * evidence.free_flow_s, evidence.seconds)
    slowness = np.log((seconds + 10) / (evidence.free_flow_s + 10))
    return {
        "margin": margin,
        "no rival": (evidence.margin_m >= WIDEST_MARGIN_M).astype(np.float32),
        "remote": np.log(1 + evidence.nearest_fix_m / 20),
        "step": step,
        "margin and step": margin * step,
        "detour": np.log((evidence.route_m + 50) / (evidence.straight_m + 50)),
        "slow": np.maximum(slowness, 0),
        "fast": np.maximum(-slowness, 0),
        "residual": np.log(1 + evidence.residual_m / 10),
        "length": np.log(1 + evidence.length_m / 20),
        "at end": evidence.at_end,
        "reverses": evidence.reverses,
        "unusual": evidence.unusual,
        "trip unmatched": evidence.trip_unmatched,
        "trip reverses": evidence.trip_reverses,
    }


def decisiveness(evidence: Evidence) -> Floats:
    """The factor on the log odds, from 0 to 1. A tie is an even chance, whatever else is known."""
    return evidence.margin_m / (evidence.margin_m + _TIE_M)


def traversal_confidence(evidence: Evidence) -> Floats:
    """The chance that each traversal was driven."""
    logit = np.full(len(evidence.margin_m), COEFFICIENTS["intercept"], np.float32)
    for name, values in features(evidence).items():
        logit += COEFFICIENTS[name] * values
    return np.asarray(1 / (1 + np.exp(-np.clip(logit * decisiveness(evidence), -12, 12))))
