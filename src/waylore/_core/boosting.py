"""LightGBM, repeatable and quiet, stopped by validation data."""

from pathlib import Path
from typing import Any

import numpy as np

from waylore._core.arrays import Floats
from waylore._core.progress import progress
from waylore._core.startup import hiding
from waylore._core.threads import JOBS

with hiding("sklearn", "pandas"):  # over a second, for interfaces that Waylore does not use
    import lightgbm as lgb

__all__ = ["apply", "boost", "lgb", "load_trees", "save_trees"]

_PATIENCE = 30
_FEW_ROWS = 5_000
"""Below this a second thread gains little, and on a busy machine waiting for it costs minutes."""


def boost(
    settings: dict[str, Any],
    train: lgb.Dataset,
    validation: lgb.Dataset | None,
    rounds: int,
    seed: int,
) -> lgb.Booster:
    """Grow up to `rounds` trees; with validation data, keep only those that help there."""
    fixed = {"seed": seed, "deterministic": True, "force_col_wise": True, "verbose": -1}
    threads = 1 if np.asarray(train.get_label()).size < _FEW_ROWS else JOBS.get() or 0
    with progress("Growing trees", rounds) as advance:

        def step(_: object) -> None:
            advance(1)

        stopping = [] if validation is None else [lgb.early_stopping(_PATIENCE, verbose=False)]
        return lgb.train(
            fixed | settings | {"num_threads": threads},
            train,
            rounds,
            valid_sets=[] if validation is None else [validation],
            callbacks=[step, *stopping],
        )


def apply(trees: lgb.Booster, features: Floats) -> Floats:
    """The trees' output. A few rows take one thread, since waking more costs more than it saves."""
    threads = 1 if len(features) < 256 else JOBS.get() or 0
    return np.asarray(trees.predict(features, num_threads=threads))


def save_trees(trees: lgb.Booster, path: Path) -> None:
    """Write trees in LightGBM's text format."""
    path.write_text(trees.model_to_string(), encoding="utf-8")


def load_trees(path: Path) -> lgb.Booster:
    """Read what `save_trees` wrote."""
    return lgb.Booster(model_str=path.read_text(encoding="utf-8"))
