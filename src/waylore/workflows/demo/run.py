"""The main job on simulated trips."""

from waylore._core.display import log
from waylore._io.files import PathLike, check_folder
from waylore.analysis.outcome import Analysis
from waylore.api import analyze
from waylore.city import read_city
from waylore.workflows.demo.simulator import HELSINKI, inject_anomalies, simulate


def run_demo(output: PathLike, budget: str, seed: int) -> Analysis:
    """Simulate a small fleet in central Helsinki and analyse it."""
    check_folder(output, "an analysis")
    log.info("Simulating trips on a real map of central Helsinki, with a few mishaps.")
    city = read_city(HELSINKI)
    trips = inject_anomalies(simulate(city, seed=seed).trips, city, seed)
    return analyze(trips, city, output=output, budget=budget, seed=seed)
