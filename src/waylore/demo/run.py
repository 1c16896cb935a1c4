"""The main job on simulated trips."""

from waylore.analysis.outcome import Analysis
from waylore.api import analyze
from waylore.city import read_city
from waylore.demo.simulator import HELSINKI, simulate
from waylore.progress import log
from waylore.storage import PathLike, check_folder


def run_demo(output: PathLike, budget: str, seed: int) -> Analysis:
    """Simulate a small fleet in central Helsinki and analyse it."""
    check_folder(output, "an analysis")
    log.info("Simulating trips on a real map of central Helsinki.")
    city = read_city(HELSINKI)
    return analyze(simulate(city, seed=seed).trips, city, output=output, budget=budget, seed=seed)
