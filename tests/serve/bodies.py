"""Requests from tables of fixes."""

import polars as pl

DEPARTURE = "2026-03-02T08:30"
PLACES = [{"lon": 24.9384, "lat": 60.1699}, {"lon": 24.9502, "lat": 60.1741}]
PLAN = {"trips": [{"departure": DEPARTURE, "points": PLACES}]}
ROUTE = f"/route/v1/driving/24.9384,60.1699;24.9502,60.1741?departure={DEPARTURE}"
TIME = "/v1/predict/travel-time"


def untidy_body(random):
    """Valid trips on or near the map, where a schema's random coordinates seldom fall."""
    kind, trips = random.choice(["plan", "recorded", "under way"]), []

    def place():
        spread = random.choice([0, 0, 1e-5, 0.002, 0.002, 0.002, 0.05, 10])
        return {axis: at + random.uniform(-spread, spread) for axis, at in PLACES[0].items()}

    for _ in range(random.choice([1, 1, 2, 3])):
        time, points = random.choice([7e8, 1_772_433_000, 1_774_746_000, 4.1e9]), []
        for _ in range(random.choice([1, 2, 2, 3, 8])):
            time += random.choice([-30, 0, 0.001, 30, 30, 30, 9_000])
            points.append(place() | ({} if kind == "plan" else {"time": time}))
            names = ["wait_s"] if kind == "plan" else ["heading_deg", "speed_mps", "accuracy_m"]
            name = random.choice([*names, *[None] * 6])
            points[-1] |= {name: random.choice([0, 360])} if name else {}
        trip = {"points": points, "driver": random.choice([None, None, 7, "a", "NULL", " "])}
        trips.append(trip | ({"destination": place()} if kind == "under way" else {}))
    return {"trips": trips}


def fixes_of(matched):
    fixes = matched.fix_table().select("trip_id", "time", "lon", "lat")
    drivers = matched.trips.table.select("trip_id", "driver")
    return fixes.join(drivers, on="trip_id", maintain_order="left")


def as_trips(table):
    """The `trips` of a body, from the rows that a file would have."""
    trips = []
    for rows in table.with_columns(pl.selectors.datetime().dt.to_string("%+")).partition_by(
        "trip_id"
    ):
        first = rows.row(0, named=True)
        trip = {name: first[name] for name in ("trip_id", "driver", "departure") if name in first}
        if "destination_lon" in first:
            trip["destination"] = {"lon": first["destination_lon"], "lat": first["destination_lat"]}
        points = rows.select(name for name in ("lon", "lat", "time", "wait_s") if name in first)
        trips.append(trip | {"points": points.to_dicts()})
    return trips
