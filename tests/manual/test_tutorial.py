"""Runs docs/tutorial.md from top to bottom, on simulated trips saved as a fleet's export."""

import hashlib
import json
import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import shapely

from tests.backbones import narrow_backbone
from tests.manual.pages import blocks
from tests.mirror import serving
from waylore.cli import main
from waylore.datasets import geofabrik
from waylore.workflows.demo.simulator import HELSINKI


def apart(trips):
    """Without the trips that follow another too soon to be told from it in a log."""
    table = trips.table.with_columns(start=trips.departure, end=trips.at_end(trips.time))
    rest_s = table.select((pl.col("start") - pl.col("end").shift()).over("driver")).to_series()
    return trips.take(np.flatnonzero(rest_s.fill_null(np.inf) > 1500))


def export(trips):
    """No trip ids, local day-first times, decimal commas, repeats and a receiver without a fix."""
    driver = np.repeat(trips.table["driver"].rank("dense").to_numpy(), trips.fix_counts)
    when = pl.from_epoch("time").dt.replace_time_zone("UTC").dt.convert_time_zone(trips.timezone)
    fixes = {"driver": driver, "time": trips.time.astype(int), "lat": trips.lat, "lon": trips.lon}
    rows = pl.DataFrame(fixes).select(
        pl.format("B{}", pl.col("driver") + 100).alias("Badge"),
        when.dt.strftime("%d.%m.%Y %H:%M:%S").alias("GPS time"),
        pl.col("lat").alias("Latitude"),
        pl.col("lon").alias("Longitude"),
    )
    lost = rows[50::900].with_columns(Latitude=0.0, Longitude=0.0)
    table = pl.concat([rows, rows[::400], lost])
    return "Position export\n" + table.write_csv(
        separator=";", decimal_comma=True, float_precision=6
    )


def geofabrik_files():
    path, extract = "/europe/finland-latest.osm.pbf", HELSINKI.read_bytes()
    finland = {
        "properties": {"id": "finland", "urls": {"pbf": f"https://site.invalid{path}"}},
        "geometry": shapely.box(19, 59, 32, 70).__geo_interface__,
    }
    return {
        "/index-v1.json": json.dumps({"features": [finland]}).encode(),
        path: extract,
        f"{path}.md5": hashlib.md5(extract).hexdigest().encode(),
    }


def test_the_tutorial(simulation, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    (_, install), (_, fleet), *steps = blocks("docs/tutorial.md")
    assert "pip install" in install
    Path("fleet.csv").write_text(export(apart(simulation.trips)))
    assert Path("fleet.csv").read_text().startswith(fleet)
    quickly = f"--steps 2 --pretraining-steps 1 --backbone {narrow_backbone(tmp_path / 'gpt')}"

    printed, names = "", {}
    with serving(geofabrik_files()) as server:
        monkeypatch.setattr(geofabrik, "HOME", server.url)
        for kind, text in steps:
            if kind == "sh":
                for line in text.replace("--budget 10m", quickly).splitlines():
                    program, *arguments = shlex.split(line, comments=True)
                    with pytest.raises(SystemExit) as stopped:
                        main(arguments)
                    printed, notes = capsys.readouterr()
                    assert (program, stopped.value.code) == ("waylore", 0), notes
            elif kind == "python":
                exec(text, names)
            elif kind == "csv":
                Path("routes.csv").write_text(text)
            else:
                assert text == printed

    assert "trajcogn" in printed
    assert set(json.loads(Path("out/metrics.json").read_text())) >= {"travel-time", "driver"}
    times = pl.read_csv("times.csv")
    assert times["status"].to_list() == ["ok", "ok"]
    assert times["seconds"].is_between(times["seconds_p10"], times["seconds_p90"]).all()
    assert names["times"]["seconds"].to_list() == pytest.approx(times["seconds"].to_list())
    for name in ("out/report.html", "odd.gpkg", "speeds.gpkg", "oddest.png"):
        assert Path(name).stat().st_size > 10_000
