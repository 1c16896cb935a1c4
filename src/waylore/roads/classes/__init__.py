"""The five road classes from a road's form and place, and the tags that look wrong."""

from waylore.roads.classes.classifier import Classifier

__all__ = ["Classifier"]
