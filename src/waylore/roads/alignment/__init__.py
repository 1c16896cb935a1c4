"""Aligning road classes, or any list of labels, with another taxonomy."""

from waylore.roads.alignment.api import align, evaluate_alignment, score_table
from waylore.roads.alignment.voting import map_labels

__all__ = ["align", "evaluate_alignment", "map_labels", "score_table"]
