"""`inspect`, `match` and `speeds`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from waylore.cli.options import Cluster, Folder, Json, Mapping, Reading, Sources, with_groups


@with_groups
def inspect(sources: Sources, *, as_json: Json = False, reading: Reading) -> None:
    """Say what was read, inferred and dropped."""
    from waylore.trips.model import summarise

    trips = reading.trips(sources)
    found = summarise(trips)
    if as_json:
        print(json.dumps(found, indent=1))
        return
    lines = [
        ("trips", f"{found['trips']:,}"),
        ("rows", f"{found['rows_kept']:,} kept of {found['rows_read']:,} read"),
        *(("dropped", f"{count:,} {reason}") for reason, count in found["dropped"].items()),
        ("period", f"{found['start']} to {found['end']}" if found["start"] else "no times"),
        ("area", f"{trips.box} ({found['timezone']})"),
        *found["inferred"].items(),
    ]
    width = max(len(subject) for subject, _ in lines)
    print("\n".join(f"{subject:{width}}  {finding}" for subject, finding in lines))


@with_groups
def match(
    sources: Sources, output: Folder, *, mapping: Mapping, cluster: Cluster = None, reading: Reading
) -> None:
    """Put trips on roads: fixes, traversals and routes."""
    from waylore._io.files import check_folder
    from waylore.analysis.inputs import as_dataset
    from waylore.analysis.match_files import save_matches

    mapping.require()
    check_folder(output, "matches")
    trips = reading.trips(sources)
    print(save_matches(as_dataset(trips, mapping.city(trips), mapping.jobs), output, cluster))


@with_groups
def speeds(
    sources: Sources,
    output: Annotated[Path, Option("--output", "-o", help=".parquet, .csv, .geojson or .gpkg.")],
    *,
    mapping: Mapping,
    cluster: Cluster = None,
    reading: Reading,
) -> None:
    """Write the observed speed on each segment in each hour."""
    from waylore._io.tables import check_table_path
    from waylore.analysis.inputs import as_dataset
    from waylore.analysis.speeds import save_speeds
    from waylore.errors import InputError

    mapping.require()
    check_table_path(output, [*sources, *mapping.files])
    trips = reading.trips(sources)
    if not trips.timed.any():
        raise InputError("Speeds need times, and these trips have none.")
    rows = save_speeds(as_dataset(trips, mapping.city(trips), mapping.jobs), output, cluster)
    print(f"{rows:,} rows: {output}")
