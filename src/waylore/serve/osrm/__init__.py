"""OSRM's `route`, `table`, `match` and `nearest` services, from a URL to a reply."""

from waylore.serve.osrm.request import SERVICES, Limits
from waylore.serve.osrm.services import Services

__all__ = ["SERVICES", "Limits", "Services"]
