"""Searching trips by route, direction, extent and pace."""

from waylore.engines.classic.similar.model import SimilarModel

MODEL = SimilarModel
