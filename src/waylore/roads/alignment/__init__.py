"""Roads, or any labels, put into another taxonomy."""

from waylore.roads.alignment.evaluation import evaluate_alignment, score_table
from waylore.roads.alignment.labelling import align_roads
from waylore.roads.alignment.mapping import map_labels

__all__ = ["align_roads", "evaluate_alignment", "map_labels", "score_table"]
