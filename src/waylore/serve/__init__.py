"""The HTTP server: OSRM's services, predictions and isochrones. It needs the extra `serve`."""

from waylore.serve.supervisor import run

__all__ = ["run"]
