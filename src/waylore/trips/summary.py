"""What a source held, as plain values."""

from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from waylore.trips.model import Trips


def summarise(trips: Trips) -> dict[str, Any]:
    """What was read, kept, dropped and inferred, ready for JSON."""
    instants = np.append(trips.departure, trips.at_end(trips.time))
    instants = instants[np.isfinite(instants)]
    start, end = (
        datetime.fromtimestamp(0, UTC) + timedelta(seconds=round(float(pick(instants)), 3))
        if len(instants)
        else None
        for pick in (np.min, np.max)
    )
    return {
        "rows_read": trips.reading.rows_read,
        "rows_kept": len(trips.lon),
        "dropped": trips.reading.dropped,
        "trips": len(trips),
        "start": start and start.isoformat(),
        "end": end and end.isoformat(),
        "bbox": list(trips.box) if len(trips.lon) else None,
        "timezone": trips.timezone,
        "inferred": trips.reading.inferred,
    }
