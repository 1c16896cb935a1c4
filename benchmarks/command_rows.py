"""Each command that `commands.py` times, with the Python call that does the same.

A name in braces is a path. In the calls, `matched` is `wl.match({trips}, {map})`, `legs` is
`wl.read_trips({geolife})` and `model(NAME)` is `wl.load` of what that `fit` command wrote.
"""

from typing import NamedTuple


class Row(NamedTuple):
    """One line of both tables."""

    name: str
    command: str
    call: str | None = None
    sizes: tuple[str, ...] = ("small", "large")


FLEET = "{trips} --map {map}"
FEW = "{few} --map {map}"
TABLE = "-o {out}/table.parquet"
FIRST = "sim-trip-00001"
ONE = ("small",)


def task_rows(task):
    source, trips = ("{geolife}", "legs") if task == "mode" else (FLEET, "matched")
    yield Row(
        f"fit {task}",
        f"fit {task} {source} --engine classic -o {{out}}/{task}",
        f"wl.fit('{task}', {trips}, engine='classic')",
    )
    yield Row(
        f"predict {task}",
        f"predict {task} {source} --model {{out}}/{task} {TABLE}",
        f"model('{task}').predict({trips})",
    )
    yield Row(
        f"evaluate {task}",
        f"evaluate {task} {source} --engine classic",
        f"wl.evaluate('{task}', {trips}, engine='classic')",
    )


FORMATS = {
    "Excel": "a.xlsx",
    "JSON array": "array.json",
    "JSON Lines": "a.jsonl",
    "Google Records": "Records.json",
    "Google Timeline": "Timeline.json",
    "KML": "a.kml",
    "TCX": "a.tcx",
    "FIT": "a.fit",
    "NMEA": "a.nmea",
    "OziExplorer": "a.plt",
    "encoded polylines": "polylines.csv",
    "zipped CSV": "a.zip",
    "CSV files of 20 fixes": "files",
}
TASKS = ("travel-time", "destination", "similar", "driver", "anomaly", "mode", "recovery")
ROWS = [
    Row("--help", "--help", sizes=ONE),
    Row("inspect", "inspect {trips}", "wl.read_trips({trips})"),
    *(
        Row(
            f"inspect, {kind}",
            f"inspect {{formats}}/{name}",
            f"wl.read_trips({{formats}} + '/{name}')",
        )
        for kind, name in FORMATS.items()
    ),
    Row(
        "match, one GPX file",
        "match {gpx} --map {gpx_map} -o {out}/matches",
        "wl.match({gpx}, {gpx_map}).route_table()",
        ONE,
    ),
    Row("match", f"match {FLEET} -o {{out}}/matches", "wl.match({trips}, {map})"),
    Row("speeds", f"speeds {FLEET} {TABLE}", "matched.speed_table()"),
    Row("stays", f"stays {{trips}} {TABLE}", "wl.stays(matched.trips)"),
    Row("summary", f"summary {FLEET} {TABLE}", "wl.summary(matched.trips, {map})"),
    Row("flows", f"flows {{trips}} {TABLE}", "wl.flows(matched.trips)"),
    *(row for task in TASKS for row in task_rows(task)),
    Row(
        "explain anomaly",
        f"explain anomaly {FLEET} --trip {FIRST} --model {{out}}/anomaly -o {{out}}/page.html",
        f"model('anomaly').explain(matched, trip='{FIRST}').save({{out}} + '/page.html')",
    ),
    Row(
        "fit, trajcogn, 20 steps",
        f"fit travel-time {FLEET} --engine trajcogn --preset fast --steps 20"
        " --pretraining-steps 10 -o {out}/trajcogn",
        "wl.fit('travel-time', matched, engine='trajcogn', preset='fast', steps=20,"
        " pretraining_steps=10)",
    ),
    Row(
        "predict, trajcogn",
        f"predict travel-time {FLEET} --model {{out}}/trajcogn {TABLE}",
        "model('trajcogn').predict(matched)",
    ),
    Row(
        "embed, trajcogn",
        f"embed {FLEET} --model {{out}}/trajcogn {TABLE}",
        "model('trajcogn').embed(matched)",
    ),
    Row(
        "trajmllm's requests, 1% of trips",
        f"predict travel-time {FEW} --engine trajmllm --llm gpt-4o"
        " --export-requests {out}/requests.jsonl",
        "wl.unfitted('travel-time', 'trajmllm', llm='gpt-4o')"
        ".export_requests({few}, {map}, output={out} + '/requests.jsonl')",
    ),
    Row(
        "analyze, classic",
        f"analyze {FLEET} --engine classic -o {{out}}/analysis",
        "wl.analyze(matched, engine='classic', output={out} + '/analysis')",
    ),
    Row("roads fit", "roads fit {roads} -o {out}/roads", "wl.roads.fit({roads})"),
    Row(
        "roads embed",
        f"roads embed {{roads}} --model {{out}}/roads {TABLE}",
        "wl.roads.embed({roads}, {out} + '/roads')",
    ),
    Row(
        "roads classify",
        f"roads classify {{roads}} --model {{out}}/roads {TABLE}",
        "wl.roads.classify({roads}, {out} + '/roads')",
    ),
    Row(
        "roads align",
        f"roads align {{roads}} --to fhwa {TABLE}",
        "wl.roads.align({roads}, 'fhwa')",
    ),
    Row(
        "roads evaluate, classes",
        "roads evaluate {roads} --no-embeddings",
        "wl.roads.evaluate({roads}, embeddings=False)",
    ),
    Row(
        "roads map-labels",
        "roads map-labels osm --to fhwa",
        "wl.roads.map_labels('osm', 'fhwa')",
        ONE,
    ),
    Row(
        "roads evaluate-alignment",
        "roads evaluate-alignment {baltimore} --to fhwa --labels {verified}"
        " --label-column functional_class",
        "wl.roads.evaluate_alignment({baltimore}, labels={verified},"
        " label_column='functional_class')",
        ONE,
    ),
    Row("demo", "demo -o {out}/demo", sizes=ONE),
]
