"""Travel time from learnt segment times, corrected by boosted trees."""

from waylore.engines.classic.travel_time.model import TravelTimeModel as MODEL  # noqa: N814

__all__ = ["MODEL"]
