"""Roads, or any labels, put into another taxonomy."""

from waylore.roads.alignment.evaluation import evaluate_alignment, score_table
from waylore.roads.alignment.labelling import align
from waylore.roads.alignment.mapping import map_labels

__all__ = ["align", "evaluate_alignment", "map_labels", "score_table"]
