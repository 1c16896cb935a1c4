import json
import subprocess
import sys

import polars as pl
import pytest

import waylore as wl
from waylore.cli import main
from waylore.tasks import TASKS
from waylore.workflows.demo.simulator import HELSINKI

MARKUP = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def rows(simulation, helsinki):
    trips = simulation.trips
    fixes = wl.match(trips, helsinki).fix_table().select("trip_id", "time", "lon", "lat")
    fixes = fixes.join(trips.table, on="trip_id", maintain_order="left")
    return fixes.with_columns(pl.format("{}{}", pl.lit(MARKUP), "trip_id").alias("trip_id"))


@pytest.fixture(scope="module")
def home(rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    rows.write_csv(folder / "trips.csv")
    rows.head(300).write_csv(folder / "few.csv")
    rows.head(0).write_csv(folder / "none.csv")
    rows.head(300).drop("lat").write_csv(folder / "no-lat.csv")
    rows.head(300).rename({"lon": "lat", "lat": "lon"}).write_csv(folder / "swapped.csv")
    (folder / "map.osm.pbf").write_bytes(HELSINKI.read_bytes())
    (folder / "cut.osm.pbf").write_bytes(HELSINKI.read_bytes()[:50_000])
    (folder / "roads.gpkg").touch()
    (folder / "mine").mkdir()
    (folder / "mine" / "notes.txt").write_text("mine")
    return folder


@pytest.fixture
def waylore(home, monkeypatch, capsys):
    def run(line, code=0):
        with pytest.raises(SystemExit) as stopped:
            main(line.replace("MAP", "--map map.osm.pbf").split())
        printed = capsys.readouterr()
        assert stopped.value.code == code, printed.err
        return printed

    monkeypatch.chdir(home)
    return run


def test_help_loads_no_heavy_library():
    code = (
        "import sys, waylore.cli.app; "
        "print({'numpy', 'polars', 'numba', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_inspect(waylore, rows):
    found = json.loads(waylore("inspect trips.csv --json").out)
    assert (found["rows_read"], found["rows_kept"], found["dropped"]) == (len(rows), len(rows), {})
    assert found["trips"] == rows["trip_id"].n_unique()
    assert (found["start"], found["end"]) == (
        rows["time"].min().isoformat(),
        rows["time"].max().isoformat(),
    )
    assert found["bbox"] == [
        rows["lon"].min(),
        rows["lat"].min(),
        rows["lon"].max(),
        rows["lat"].max(),
    ]
    assert "Europe/Helsinki" in waylore("inspect trips.csv").out


def test_match_and_speeds(waylore, home):
    waylore("match few.csv MAP -o matched")
    fixes, traversals, routes = (
        pl.read_parquet(home / "matched" / f"{name}.parquet")
        for name in ("fixes", "traversals", "routes")
    )
    assert len(fixes) == 300
    assert set(routes["trip_id"]) == set(fixes["trip_id"])
    assert traversals["length_m"].sum() == pytest.approx(routes["length_m"].sum(), rel=1e-5)
    waylore("speeds few.csv MAP -o speeds.csv")
    assert 10 < pl.read_csv(home / "speeds.csv")["speed_kmh"].median() < 40


def test_analyze_writes_everything_and_says_what_it_skipped(waylore, home, rows):
    assert "mode was skipped" in waylore("analyze trips.csv MAP -o out --engine classic").out
    out, ran = home / "out", set(TASKS) - {"mode"}
    metrics = json.loads((out / "metrics.json").read_text())
    assert set(metrics) == {path.name for path in (out / "models").iterdir()} == ran
    assert (
        metrics["travel-time"]["classic"]["mae_s"] < metrics["travel-time"]["mean speed"]["mae_s"]
    )
    assert set(pl.read_parquet(out / "trips.parquet")["trip_id"]) == set(rows["trip_id"])
    page = (out / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert MARKUP not in page
    assert "OpenStreetMap contributors" in page
    for task in ran:
        waylore(f"predict {task} few.csv MAP --model out/models/{task} -o {task}.csv")
        assert set(pl.read_csv(home / f"{task}.csv")["trip_id"]) == set(rows.head(300)["trip_id"])


def test_analyze_on_a_handful_of_trips_falls_back_on_priors(waylore, home):
    assert "needs 30 usable trips" in waylore("analyze few.csv MAP -o small").out
    assert pl.read_parquet(home / "small" / "trips.parquet")["expected_s"].min() > 0


def test_fit_then_predict_planned_routes(waylore, home):
    waylore("fit travel-time trips.csv MAP --engine classic -o eta")
    (home / "plan.csv").write_text(
        "trip_id,lon,lat,departure\n"
        "007,24.938,60.166,2025-06-10 08:00\n007,24.950,60.176,2025-06-10 08:00\n"
    )
    waylore("predict travel-time plan.csv MAP --model eta -o eta.parquet")
    row = pl.read_parquet(home / "eta.parquet").row(0, named=True)
    assert row["trip_id"] == "007"
    assert 100 < row["seconds_p10"] < row["seconds"] < row["seconds_p90"] < 1000
    assert "not for driver" in waylore("predict driver few.csv MAP --model eta -o d.csv", 2).err


def test_detour_rates_has_a_row_for_each_driver(waylore, home, rows):
    assert (
        "with more detours than the rest" in waylore("detour-rates trips.csv MAP -o rates.csv").out
    )
    rates = pl.read_csv(home / "rates.csv")
    assert sorted(rates["driver"]) == sorted(rows["driver"].unique())
    assert rates["trips"].sum() == rows["trip_id"].n_unique()


@pytest.mark.parametrize("task", ["travel-time", "similar", "anomaly", "mode"])
def test_answers_without_a_model_say_so(waylore, home, task):
    printed = waylore(f"predict {task} few.csv MAP --engine classic -o prior.parquet")
    assert "physical priors" in printed.err
    assert pl.read_parquet(home / "prior.parquet")["status"][0] == "ok"


def test_similar_among_another_file(waylore, home):
    waylore("predict similar few.csv MAP --engine classic --among trips.csv --top 3 -o s.parquet")
    found = pl.read_parquet(home / "s.parquet")
    assert found.row(0, named=True)["match_id"] == found["trip_id"][0]
    assert found["rank"].max() == 3


def test_evaluate_prints_a_table_or_json(waylore):
    line = "evaluate travel-time trips.csv MAP --engine classic"
    found = json.loads(waylore(f"{line} --json").out)
    assert f"{found['metrics']['classic']['mae_s']:.1f} [" in waylore(line).out
    assert sum(found["trips"].values()) + sum(found["left_out"].values()) == 1200


def test_the_demo_labels_its_trips_simulated(waylore, home):
    assert "simulated" in waylore("demo -o demo --budget 0s").out
    assert "<strong>simulated</strong>" in (home / "demo" / "report.html").read_text()
    for table in (home / "demo").glob("*.parquet"):
        assert pl.read_parquet(table)["simulated"].all()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("analyze absent.csv MAP -o new", "absent.csv"),
        ("analyze few.csv --map absent.pbf -o new", "absent.pbf"),
        ("analyze no-lat.csv MAP -o new", "lat"),
        ("analyze none.csv MAP -o new", "none.csv"),
        ("analyze swapped.csv MAP -o new", "swapped"),
        ("analyze few.csv --map cut.osm.pbf -o new", "cut.osm.pbf"),
        ("analyze few.csv -o new", "--map"),
        ("analyze few.csv MAP -o mine", "did not write"),
        ("analyze few.csv MAP -o new --budget 5", "unit"),
        ("analyze few.csv MAP -o new --engine magic", "magic"),
        ("match few.csv MAP -o new --column lon", "ROLE=NAME"),
        ("fit eta few.csv MAP -o new", "travel-time"),
        ("fit travel-time few.csv MAP -o new", "needs 30 usable trips"),
        ("predict driver few.csv MAP --engine classic -o new.csv", "fitted model"),
        ("predict travel-time few.csv MAP -o new.csv", "--model"),
        ("predict travel-time few.csv MAP --model mine -o new.csv", "not a model"),
        ("predict travel-time few.csv MAP --engine classic -o few.csv", "also an input"),
        ("speeds few.csv --map roads.gpkg -o roads.gpkg", "also an input"),
        ("predict mode few.csv --map roads.gpkg --engine classic -o roads.gpkg", "also an input"),
        ("predict anomaly few.csv MAP --engine classic --legs -o new.csv", "--legs does not apply"),
        ("predict mode few.csv --engine classic --among few.csv -o new.csv", "--among does not"),
    ],
)
def test_a_mistake_is_a_short_message_and_leaves_nothing_behind(waylore, home, line, cause):
    before = sorted(home.rglob("*"))
    printed = waylore(line, code=2)
    assert cause in printed.err
    assert len(printed.err.splitlines()) <= 5
    assert sorted(home.rglob("*")) == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("summary few.csv --by driver --by day -o x.csv", "--by only once. Put commas"),
        ("speeds few.csv MAP --when=mon-fri --when 16-19 -o x.csv", "--when only once. Join"),
    ],
)
def test_a_repeated_option_does_not_lose_its_first_value(line, message, waylore):
    assert message in waylore(line, code=2).err
