"""The side of the road that traffic keeps to, by the country of a place's time zone."""

from functools import cache
from importlib.resources import files

from waylore.trips.clock import zone_at

_LEFT_HAND_COUNTRIES = """
    AG AI AU BB BD BM BN BS BT BW CC CK CX CY DM FJ FK GB GD GG GY HK ID IE IM IN JE JM JP KE KI KN
    KY LC LK LS MO MS MT MU MV MW MY MZ NA NF NP NR NU NZ PG PK PN SB SC SG SH SR SZ TC TH TK TL TO
    TT TV TZ UG VC VG VI WS ZA ZM ZW
"""


def keeps_left(lon: float, lat: float) -> bool:
    """Whether traffic at a place drives on the left."""
    return zone_at(lon, lat) in _left_hand_zones()


@cache
def _left_hand_zones() -> frozenset[str]:
    lines = files("tzdata").joinpath("zoneinfo/zone.tab").read_text(encoding="utf-8").splitlines()
    countries, rows = _LEFT_HAND_COUNTRIES.split(), (line.split("\t") for line in lines)
    return frozenset(row[2] for row in rows if row[0] in countries)
