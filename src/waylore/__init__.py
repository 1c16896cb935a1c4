"""Answers about trips and roads from raw GPS tracks and an OpenStreetMap extract."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from waylore.errors import InputError, ModelError, OutputError, UnavailableError, WayloreError

if TYPE_CHECKING:
    from waylore import roads
    from waylore._core.geometry import Box
    from waylore._io.tables import write_table
    from waylore.api import (
        analyze,
        evaluate,
        export_exam,
        export_fit,
        fit,
        load,
        match,
        match_to_folder,
        unfitted,
    )
    from waylore.city import City, read_city
    from waylore.datasets import download_map, download_porto
    from waylore.engines import Estimator
    from waylore.evaluation.results import Evaluation
    from waylore.matching import MatchedTrips
    from waylore.model.model import Model
    from waylore.plots import plot
    from waylore.trips import Trips, read_trips
    from waylore.workflows.analyze import Analysis
    from waylore.workflows.detour_rates import detour_rates
    from waylore.workflows.dispatch import isochrones, matrix
    from waylore.workflows.mobility import flows, stays, summary
    from waylore.workflows.planner import Planner
    from waylore.workflows.road_report import report_roads
    from waylore.workflows.speeds import speeds

# OpenMP's threads spin while they wait, so that beside any other busy program torch and LightGBM
# run many times slower. A very short spin keeps their speed alone. It reads these when loaded.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "300")
# Or the model hub would hear of every run, even with the model already on this machine.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__all__ = [
    "Analysis",
    "Box",
    "City",
    "Estimator",
    "Evaluation",
    "InputError",
    "MatchedTrips",
    "Model",
    "ModelError",
    "OutputError",
    "Planner",
    "Trips",
    "UnavailableError",
    "WayloreError",
    "analyze",
    "detour_rates",
    "download_map",
    "download_porto",
    "evaluate",
    "export_exam",
    "export_fit",
    "fit",
    "flows",
    "isochrones",
    "load",
    "match",
    "match_to_folder",
    "matrix",
    "plot",
    "read_city",
    "read_trips",
    "report_roads",
    "roads",
    "speeds",
    "stays",
    "summary",
    "unfitted",
    "write_table",
]

_HOMES = {
    "Box": "_core.geometry",
    "City": "city",
    "Estimator": "engines",
    "Planner": "workflows.planner",
    "Trips": "trips",
    "detour_rates": "workflows.detour_rates",
    "download_map": "datasets",
    "download_porto": "datasets",
    "flows": "workflows.mobility",
    "isochrones": "workflows.dispatch",
    "matrix": "workflows.dispatch",
    "plot": "plots",
    "read_city": "city",
    "read_trips": "trips",
    "report_roads": "workflows.road_report",
    "speeds": "workflows.speeds",
    "stays": "workflows.mobility",
    "summary": "workflows.mobility",
    "write_table": "_io.tables",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `waylore --help` does not wait for numba."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "roads":
        return import_module(f"{__name__}.roads")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
