import io
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
import polars as pl
import pytest

import waylore as wl
from waylore._io.tables import ATTRIBUTION
from waylore.city import model as city_plot
from waylore.plots import axes
from waylore.trips import model

ODD = r"_$\nonsense$ <b>"


def words(ax):
    """The text of the figure as it is drawn."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(page := io.StringIO(), format="svg")
    return page.getvalue().replace("&lt;", "<").replace("&gt;", ">")


def shows(ax, lon, lat):
    (west, east), (south, north) = ax.get_xlim(), ax.get_ylim()
    return wl.Box(west, south, east, north).holds(np.array(lon), np.array(lat)).all()


def test_plots_stack_with_true_proportions_and_one_credit(matched, helsinki):
    ax = helsinki.plot()
    assert len(ax.collections[0].get_paths()) == len(helsinki.pieces)
    assert matched.plot(ax=ax) is ax
    assert words(ax).count(ATTRIBUTION) == 1
    assert ax.get_title("left") == "1,200 simulated trips"
    assert ax.collections[1].get_array().sum() == len(matched.routes.segment)
    origin, east, north = ax.transData.transform([(24.94, 60.17), (24.95, 60.17), (24.94, 60.18)])
    assert (east - origin)[0] / (north - origin)[1] == pytest.approx(0.4974, abs=0.002)


def test_a_trip_fills_the_view_over_or_under_the_city(matched, helsinki):
    trips = matched.trips
    short, long = (
        trips.take(np.array([pick(trips.duration_s)])) for pick in (np.argmin, np.argmax)
    )
    alone = trips.plot(trip=short.ids[0])
    assert ATTRIBUTION not in words(alone)
    view = alone.axis()
    assert helsinki.plot(alone).axis() == view != helsinki.plot().axis()
    assert short.plot(helsinki.plot()).axis() == view
    both = short.plot(long.plot(), color="red")
    assert all(shows(both, one.lon, one.lat) for one in (short, long))


def test_one_match_and_its_id_as_text(matched):
    trips = matched.trips
    ids = trips.ids.cast(pl.String).scatter(3, ODD)
    matched = replace(matched, trips=replace(trips, table=trips.table.with_columns(ids)))
    ax = matched.plot(trip=ODD)
    assert all(text in words(ax) for text in (f"trip {ODD}", "matched fix", ATTRIBUTION))
    steps = np.diff(ax.collections[0].get_segments()[0] * [0.4974, 1], axis=0)
    assert 111_195 * np.hypot(*steps.T).sum() == pytest.approx(matched.routes.length_m[3], rel=0.01)
    assert matched.plot(trip=ids[:2]).get_title("left") == "2 simulated trips"
    with pytest.raises(wl.InputError, match="no trip 'absent'"):
        matched.plot(trip=[ODD, "absent"])


@pytest.mark.parametrize("ids", [[7, 8], [7.0, 8.0], ["7", "8"]])
def test_ids_as_typed(simulation, ids):
    trips = replace(simulation.trips.take(np.arange(2)), table=pl.DataFrame({"trip_id": ids}))
    assert [trips.find(one).tolist() for one in (8, " 8", ids)] == [[1], [1], [0, 1]]


def test_whatever_is_left_out_is_stated(simulation, helsinki, monkeypatch):
    trips = simulation.trips
    lon = trips.lon.copy()
    lon[5] = 114.0
    ax = replace(trips, lon=lon).plot()
    assert "1 far point out of view" in words(ax)
    assert ax.get_xlim()[1] < 25.1
    monkeypatch.setattr(model, "_SAMPLE_TRIPS", 50)
    monkeypatch.setattr(city_plot, "MOST_LINES", 70)
    ax = trips.plot(helsinki.plot())
    assert [len(layer.get_paths()) for layer in ax.collections[:2]] == [70, 50]
    assert "a random 50 of 1,200 trips" in words(ax)
    assert "the 70 most important" in words(ax)
    monkeypatch.setattr(axes, "_MAX_POINTS", 1000)
    log = replace(
        trips.take(np.array([0])), offsets=np.array([0, len(lon)]), lon=lon, lat=trips.lat
    )
    assert len((ax := log.plot()).collections[0].get_segments()[0]) <= 1000
    assert "one point in" in words(ax)


def test_nothing_to_draw(matched):
    none = matched.take(np.arange(0))
    for ax in (none.plot(), none.trips.plot(), wl.plot(matched.route_table().clear())):
        assert ">0 simulated" in words(ax)


def test_tables(matched, helsinki):
    speeds = matched.speed_table().head(200)
    ax = wl.plot(speeds, cmap="magma")
    assert ax.collections[0].get_array().tolist() == speeds["speed_kmh"].to_list()
    assert ATTRIBUTION in words(ax)
    places = pl.DataFrame(
        {"lon": [24.94, 24.95, None, 24.96], "lat": 60.17, ODD: [ODD, None, "x", "y"]}
    )
    ax = wl.plot(places, ODD, ax=helsinki.plot())
    assert words(ax).count(ODD) == 2
    assert "1 row without a place" in words(ax)
    assert len(np.unique(ax.collections[1].get_facecolor(), axis=0)) == 3
    for table, column, message in (
        (places, "nope", "no column 'nope'"),
        (places.drop("lon"), None, "no places"),
        (matched, None, "of their own"),
    ):
        with pytest.raises(wl.InputError, match=message):
            wl.plot(table, column)


def test_road_scores():
    common = {"split": ["random", "blocks"], "macro_f1": [0.75, 0.5], "accuracy": [0.9, 0.8]}
    ax = wl.plot(pl.DataFrame(common | {"model": "gated", "samples": 8, "city": [None, ODD]}))
    assert [bar.get_width() for bar in ax.patches] == [0.75, 0.5]
    assert f"blocks split, {ODD}" in words(ax)
    ax = wl.plot(pl.DataFrame(common | {"method": "paper", "share": 0.01}), "accuracy")
    assert [bar.get_width() for bar in ax.patches] == [0.9, 0.8]
    assert "1% of the labels" in words(ax)


def test_scores(evaluation, matched):
    for metric in ("mae_s", "mape_pct"):
        ax = evaluation.plot(metric=None if metric == "mae_s" else metric, exam="driven route")
        names = [label.get_text() for label in ax.get_yticklabels()]
        drawn = dict(zip(names, (bar.get_width() for bar in ax.patches), strict=True))
        assert drawn == {name: found[metric] for name, found in evaluation.metrics.items()}
    with pytest.raises(wl.InputError, match="has mae_s, rmse_s"):
        evaluation.plot(metric="mae")
    analysis = wl.Analysis(Path("out"), matched.trips.table, {"travel-time": evaluation}, {})
    assert "mae_s (lower is better)" in words(analysis.plot())
    both = replace(analysis, evaluations={"travel-time": evaluation, "(sample)": evaluation})
    assert len(both.plot().patches) == 2 * len(evaluation.metrics)


def test_a_model(evaluation, helsinki):
    model = evaluation.best
    assert len(model.pipeline.coverage.known) / 2 <= len(model.plot().collections[-1].get_paths())
    loaded = replace(model, city=None)
    assert "roads it has seen" not in words(loaded.plot())
    assert "roads it has seen" in words(loaded.plot(city=helsinki))
    anywhere = replace(model, pipeline=replace(model.pipeline, coverage=None)).plot()
    assert anywhere.patches[0].get_width() == model.record["scores"]["mae_s"]
    with pytest.raises(wl.InputError, match="not fitted"):
        wl.unfitted("travel-time").plot()


def test_without_matplotlib(helsinki, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(wl.UnavailableError, match=r'"plot".*pip install "matplotlib'):
        helsinki.plot()


def test_only_a_plot_imports_matplotlib():
    code = "import sys; from waylore import *; print(sorted(sys.modules))"
    assert "'matplotlib'" not in subprocess.check_output([sys.executable, "-c", code], text=True)
