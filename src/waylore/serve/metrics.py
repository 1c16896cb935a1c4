"""Prometheus's metrics. Each worker keeps its own in a file, and any worker adds them all up."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)

_REQUESTS = Counter("waylore_requests", "Requests answered.", ["service", "status"])
_SECONDS = Histogram(
    "waylore_request_seconds", "From a request to its reply.", ["service"], buckets=_BUCKETS_S
)
WORKERS = Gauge("waylore_workers", "Workers that are ready.", multiprocess_mode="livesum")
MODELS = Gauge(
    "waylore_model_workers",
    "Workers that answer with this model.",
    ["task", "version"],
    multiprocess_mode="livesum",
)
REFUSED = Gauge(
    "waylore_refused_inputs",
    "Model folders and recent files that could not be taken up.",
    ["kind"],
    multiprocess_mode="livemax",
)


def set_recent(trips: int, last_fix_s: float) -> None:
    """The lowest worker's values are shown."""
    _lowest("waylore_recent_trips", "Recent trips in use.").set(trips)
    last = _lowest("waylore_recent_last_fix_timestamp_seconds", "The time of their last fix.")
    last.set(last_fix_s)


@cache
def _lowest(name: str, meaning: str) -> Gauge:
    """Not made on import, or a worker that is still loading would report 0 for all."""
    return Gauge(name, meaning, multiprocess_mode="livemin")


def observe(service: str, status: int, seconds: float) -> None:
    """Count a request. `service` is one of a few names, never text from the request."""
    counter, histogram = _series(service, status)
    counter.inc()
    histogram.observe(seconds)


@cache
def _series(service: str, status: int) -> tuple[Counter, Histogram]:
    return _REQUESTS.labels(service, status), _SECONDS.labels(service)


def exposition() -> bytes:
    """The metrics of all workers, in Prometheus's text format."""
    registry = CollectorRegistry()
    MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return generate_latest(registry)
