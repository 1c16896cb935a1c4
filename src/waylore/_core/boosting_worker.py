"""The program that trains with LightGBM, for `boosting_process.py`. It imports nothing of Waylore.

It reads pickles from standard input: the module search path, and then one job after another. For
each job it writes None after every round, and then the model's text or an exception.
"""

import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import Any

_UNUSED = ("dask", "matplotlib", "pandas", "polars", "pyarrow", "sklearn")
"""LightGBM would import these, which takes a second and loads scikit-learn's OpenMP as well."""


def _train(job: dict[str, Any], report: Callable[[None], None]) -> str:
    import lightgbm as lgb

    held = [] if job["validation"] is None else [lgb.Dataset(**job.pop("validation"))]
    stopping = [lgb.early_stopping(job["patience"], verbose=False)] if held else []
    trained = lgb.train(
        job["settings"],
        lgb.Dataset(**job.pop("train")),
        job["rounds"],
        valid_sets=held,
        callbacks=[lambda _: report(None), *stopping],
    )
    return trained.model_to_string()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    jobs, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that LightGBM prints is taken for a reply
    sys.path[:] = pickle.load(jobs)
    sys.modules.update(dict.fromkeys(_UNUSED))  # type: ignore[arg-type]

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    while jobs.peek(1):
        try:
            reply(_train(pickle.load(jobs), reply))
        except (OSError, MemoryError, ImportError) as error:
            reply(error)
        except Exception as error:  # LightGBM's own class would make the parent import LightGBM
            reply(RuntimeError(f"LightGBM could not train: {error}"))


if __name__ == "__main__":
    _serve()
