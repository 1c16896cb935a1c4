"""Mode from how a leg moves and, with a map, from the railways and stops along it."""

from waylore.engines.classic.mode.model import ModeModel

MODEL = ModeModel
