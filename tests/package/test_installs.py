import json
import re
import shlex
import shutil
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from packaging.requirements import Requirement

import waylore as wl
from waylore.workflows.demo.simulator import HELSINKI

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
TRIPS, MAP = "työ/my trips.csv", "työ/Helsingin kartta.osm.pbf"


@pytest.fixture(scope="module")
def user(from_git, simulation, helsinki):
    (from_git.folder / TRIPS).parent.mkdir()
    fixes = wl.match(simulation.trips.take(np.arange(150)), helsinki).fix_table()
    fixes = fixes.select(pl.format("Töölö {}", "trip_id").alias("trip_id"), "time", "lon", "lat")
    fixes.write_csv(from_git.folder / TRIPS)
    shutil.copy(HELSINKI, from_git.folder / MAP)
    return from_git


def test_the_archives_hold_the_package_and_nothing_else(sdist, wheel):
    sources = (ROOT / "src").glob("waylore/**/*")
    files = (file for file in sources if file.is_file() and "__pycache__" not in file.parts)
    names = zipfile.ZipFile(wheel).namelist()
    assert {name for name in names if ".dist-info/" not in name} == {
        file.relative_to(ROOT / "src").as_posix() for file in files
    }
    assert {Path(name).name for name in names if "/licenses/" in name} == {"LICENSE", "NOTICE"}
    assert {path.name for path in sdist.iterdir()} == {
        *("src", "docs", "README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE"),
        *("pyproject.toml", "PKG-INFO", ".gitignore"),
    }


def test_every_dependency_is_pinned_within_its_bounds():
    lines = (ROOT / "constraints.txt").read_text().lower().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    groups = [PROJECT["dependencies"], *(EXTRAS[name] for name in EXTRAS if name != "all")]
    wanted = [Requirement(line) for group in groups for line in group]
    assert {each.name for each in wanted} == set(pins)
    assert [each for each in wanted if pins[each.name] not in each.specifier] == []


def test_the_base_install_has_nothing_optional(from_wheel):
    names = ["torch", "dask", "matplotlib", "pandas", "geopandas", "psutil", "waylore"]
    code = f"import importlib.util as u; print(*filter(None, map(u.find_spec, {names})), sep='|')"
    [origin] = from_wheel.run("python", "-c", code).stdout.split("|")
    assert str(from_wheel.folder) in origin


def test_the_demo_runs_from_a_wheel_in_a_locale_that_knows_only_ascii(from_wheel):
    done = from_wheel.run("waylore", "demo", LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0")
    assert 'the extra "neural"' in done.stderr
    out = from_wheel.folder / "waylore-demo"
    assert "© OpenStreetMap contributors" in (out / "report.html").read_text()
    errors = json.loads((out / "metrics.json").read_text())["travel-time"]
    assert min(errors, key=lambda engine: errors[engine]["mae_s"]) == "classic"


def test_analyze_runs_from_a_git_url(user):
    user.run("waylore", "analyze", TRIPS, "--map", MAP, "-o", "työ/my results")
    out = user.folder / "työ/my results"
    trips = pl.read_parquet(out / "trips.parquet")
    assert trips["trip_id"].str.starts_with("Töölö ").sum() == 150
    assert trips["expected_s"].count() > 140
    assert (out / "report.html").is_file()


@pytest.mark.parametrize(
    ("extra", "line"),
    [
        ("neural", "waylore fit travel-time {trips} --map {map} --engine trajcogn -o model"),
        ("neural", "waylore roads embed {map} -o roads.parquet"),
        ("cluster", "waylore match {trips} --map {map} --cluster tcp://127.0.0.1:1 -o matches"),
        ("plot", "python -c 'import sys, waylore; waylore.read_trips(sys.argv[1]).plot()' {trips}"),
    ],
)
def test_a_missing_extra_is_named_with_its_packages(user, extra, line):
    program, *arguments = (word.format(trips=TRIPS, map=MAP) for word in shlex.split(line))
    said = user.run(program, *arguments, code=2 if program == "waylore" else 1).stderr
    [packages] = re.findall(f'the extra "{extra}": `pip install (.*)`', said)
    assert sorted(shlex.split(packages)) == sorted(EXTRAS[extra])
