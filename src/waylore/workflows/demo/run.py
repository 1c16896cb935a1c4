"""The demo: an analysis of simulated trips."""

from waylore._core.display import log
from waylore._io.files import PathLike, check_folder
from waylore.city import read_city
from waylore.engines.registry import ENGINES, make_configs
from waylore.model.fitting import Plan
from waylore.tasks import Dataset
from waylore.workflows.analyze import Analysis, run_analysis
from waylore.workflows.demo.simulator import HELSINKI, inject_anomalies, simulate


def run_demo(output: PathLike, budget: str, seed: int) -> Analysis:
    """Simulate a small fleet in central Helsinki and analyse it."""
    check_folder(output, "an analysis")
    engines = [engine for engine in ENGINES.values() if engine.joins_auto]
    options = {"budget": budget, "preset": "compact"}  # or `auto` would not try so few trips
    plan = Plan([], True, make_configs(engines, options, "analyze"))
    log.info("Simulating trips on a real map of central Helsinki, with a few anomalies.")
    city = read_city(HELSINKI)
    trips = inject_anomalies(simulate(city, seed=seed).trips, city, seed)
    return run_analysis(Dataset(trips, city), output, plan, seed)
