"""Destinations, by a vote among past trips.

Boosted trees guess where a prefix leads. Past prefixes with a like place, guess and hour then vote
with their real ends, and so do the trips that passed along the same segment.
"""

from waylore.engines.classic.destination.model import DestinationModel

MODEL = DestinationModel
