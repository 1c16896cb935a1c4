"""The engines, and the contract for writing another. docs/own-engine.md shows how."""

from waylore._core.options import option
from waylore.engines.base import Config, Engine, Estimator
from waylore.engines.registry import register_engine

__all__ = ["Config", "Engine", "Estimator", "option", "register_engine"]
