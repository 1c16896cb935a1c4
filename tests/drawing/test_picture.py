import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageColor

from tests import maps
from waylore._core.geometry import Box
from waylore._io.tables import ATTRIBUTION
from waylore.city import read_city
from waylore.drawing import (
    Line,
    Mark,
    View,
    draw,
    end_marks,
    is_unmapped,
    labels,
    nearby,
    segment_marks,
)
from waylore.drawing.canvas import Canvas
from waylore.drawing.labels import scale_bar_m
from waylore.drawing.picture import GROUND, ROADS, WATER
from waylore.errors import InputError

BLUE, PALE, RED = "#1447d6", "#86a5f0", "#e3101e"
VIEW = View.around(*maps.degrees([0, 800], [0, 800]))


def line(*points, role="trip"):
    return Line(*maps.degrees(*np.transpose(points)), role)


TRIP = line((100, 200), (600, 200), (600, 500))


def pixels(city, *overlays, view=VIEW, **layers):
    return np.array(Image.open(io.BytesIO(draw(city, view, *overlays, **layers, format="png"))))


def where(image, colour):
    return (image == ImageColor.getrgb(colour)).all(axis=2)


def has(image, colour, east_m, north_m):
    x, y = VIEW.pixels(*maps.degrees(east_m, north_m))
    return where(image, colour)[int(y), int(x)]


@pytest.fixture
def written(monkeypatch):
    """The text and the box of every label that is drawn."""
    texts, found, blit = {}, [], Canvas.blit

    def recording(make):
        def made(text, *style):
            sprite = make(text, *style)
            texts[id(sprite)] = text
            return sprite

        return made

    def recording_blit(canvas, sprite, x, y, **options):
        if id(sprite) in texts:
            height, width = sprite.shape
            left, top = round(x - width / 2), round(y - height / 2)
            found.append((texts[id(sprite)], np.s_[top : top + height, left : left + width]))
        blit(canvas, sprite, x, y, **options)

    for name in ("_text_sprite", "_tag_sprite"):
        monkeypatch.setattr(labels, name, recording(getattr(labels, name)))
    monkeypatch.setattr(Canvas, "blit", recording_blit)
    return found


def test_the_map_shows_each_thing_in_its_place(town):
    image = pixels(town)
    assert has(image, ROADS["primary"].colour, 30, 400)
    assert has(image, ROADS["local"].colour, 30, 300)
    assert has(image, GROUND, 30, 330)
    assert has(image, "#cde8bf", 130, 625)
    assert has(image, WATER, 880, 400)
    assert not has(image, GROUND, 30, 725)


def test_roles_and_marks(town):
    lines = [
        line((0, 200), (600, 200), (600, 700), role="rest"),
        line((300, 200), (340, 200), role="suspect"),
        TRIP,
        line((450, 450), role="fixes"),
    ]
    image = pixels(town, lines, end_marks(TRIP))
    assert has(image, PALE, 20, 200)
    assert has(image, BLUE, 600, 300)
    assert has(image, RED, 320, 200)
    assert has(image, "black", 450, 450)
    assert has(image, "#0b8a35", 100, 200)
    assert has(image, "#111111", 600, 500)
    assert has(pixels(town, [TRIP], end_marks(TRIP, "now")), "#e86a00", 600, 500)
    assert not has(pixels(town, [TRIP], end_marks(TRIP, None)), "#111111", 600, 500)


@pytest.mark.parametrize("eastwards", [True, False])
def test_an_arrow_narrows_in_the_direction_of_travel(eastwards):
    points = [(350, 400), (450, 400)][:: 1 if eastwards else -1]
    widths = where(pixels(None, [line(*points)]), BLUE).sum(axis=0)
    assert (widths[:384].max() > widths[384:].max()) == eastwards


def test_a_nan_breaks_a_line():
    image = pixels(None, [line((0, 0), (300, 0), (np.nan, np.nan), (500, 0), (800, 0))])
    assert [has(image, BLUE, east_m, 0) for east_m in (100, 400, 700)] == [True, False, True]


@pytest.mark.parametrize("layer", ["pois", "signals", "pieces"])
def test_a_layer_shows_only_its_own_rows(town, layer):
    colours = {"pois": "#8a1fa8", "signals": "#ffd60a", "pieces": "#5fd38a"}
    route = line((0, 0), (400, 0))
    image = pixels(town, [route], **{layer: getattr(nearby(town, route, 60), layer)})
    assert {name for name, colour in colours.items() if where(image, colour).any()} == {layer}
    assert not where(image, colours[layer])[:500].any()


def test_labels_avoid_each_other_and_the_trip(town, written):
    numbers = [str(number) for number in range(12)]
    marks = [*end_marks(TRIP), *segment_marks(town, np.arange(24, 36), numbers)]
    covered = where(pixels(None, [TRIP]), BLUE).astype(int)
    written.clear()
    pixels(town, [TRIP], marks, pois=nearby(town, TRIP, 60).pois)
    for _, box in written:
        covered[box] += 1
    texts = {text for text, _ in written}
    assert covered.max() == 1
    assert texts >= {"START", "END", "Street 2", "Avenue 6", "200 m", ATTRIBUTION, *numbers}
    assert any(text.startswith("Cafe") for text in texts)


def test_marks_in_one_place_each_get_a_tag(written):
    pixels(None, [], [Mark(*maps.degrees(400, 400), "point", str(n)) for n in range(10)])
    covered = np.zeros((768, 768), int)
    for _, box in written:
        covered[box] += 1
    assert len(written) == 11
    assert covered.max() == 1


def test_a_name_with_no_font_falls_back_to_the_english_one(tmp_path, written):
    town = maps.Map()
    town.road([(0, 100), (800, 100)], {"name": "长安街", "name:en": "Chang'an Avenue"})
    town.road([(0, 300), (800, 300)], name="王府井")
    town.road([(0, 500), (800, 500)], name="Triq Ħal Għargħur")
    town.road([(0, 700), (800, 700)], ref="7")
    town.node((400, 400), {"name": "故宫", "name:en": "Palace"}, tourism="museum")
    pixels(read_city(town.write(tmp_path / "a.osm.pbf")), pois=np.array([0]))
    names = {"Chang'an Avenue", "Triq Ħal Għargħur", "Road 7", "Palace"}
    assert {text for text, _ in written} == names | {"200 m", ATTRIBUTION}


def test_the_scale_bar_is_as_long_as_it_says():
    x = VIEW.pixels(*maps.degrees([0, scale_bar_m(VIEW)], [400, 400]))[0]
    assert where(pixels(None), "black")[755, :400].sum() == pytest.approx(x[1] - x[0], abs=3)


def test_the_same_bytes_from_any_thread(town):
    def picture(number):
        view = VIEW._replace(west=VIEW.west + number % 2)
        return draw(town, view, [TRIP], end_marks(TRIP), **nearby(town, TRIP, 60)._asdict())

    with ThreadPoolExecutor(4) as pool:
        pictures = list(pool.map(picture, range(16)))
    assert pictures == [picture(0), picture(1)] * 8
    assert pictures[0] != pictures[1]
    assert Image.open(io.BytesIO(pictures[0])).format == "JPEG"


def test_the_map_beyond_the_view_changes_nothing(tmp_path):
    path = maps.write_grid(
        tmp_path / "a.osm.pbf", 40, 40, 200, main_every=3, signals=True, pois=True
    )
    part = read_city(path, around=Box(*maps.degrees(-200, -200), *maps.degrees(1000, 1000)))
    whole = read_city(path)
    first, second = (
        draw(city, VIEW, [TRIP], **nearby(city, TRIP, 150)._asdict()) for city in (part, whole)
    )
    assert len(part) < len(whole) / 4
    assert first == second


@pytest.mark.parametrize("size_px", [128, 333, 1024])
@pytest.mark.parametrize(
    "points",
    [[(0, 0)], [(0, 0), (0, 0)], [(0, 0), (300, 0), (0, 0)], [(0, 0), (-700_000, -5_500_000)]],
    ids=["one fix", "parked", "there and back", "an outlier"],
)
def test_odd_trips_and_sizes(town, points, size_px):
    trip = line(*points)
    for shown in (trip, TRIP):
        view = View.around(shown.lon, shown.lat, size_px=size_px)
        lines, near = [trip, trip._replace(role="rest")], nearby(town, trip, 50)._asdict()
        image = pixels(town, lines, end_marks(trip), view=view, **near)
        assert image.shape == (size_px, size_px, 3)
        assert shown is TRIP or where(image, "#0b8a35").any()


def test_a_view_has_its_margin_and_least_width():
    x, y = VIEW.pixels(*maps.degrees([0, 800], [0, 800]))
    assert [*x, *y] == pytest.approx([76.8, 691.2, 691.2, 76.8], abs=0.2)
    assert View.around(*maps.degrees([0], [0]), least_width_m=300).width_m == pytest.approx(300)


def test_a_view_of_nothing_or_of_no_size_is_refused():
    with pytest.raises(InputError, match="at least one position"):
        View.around(np.array([np.nan]), np.array([np.nan]))
    with pytest.raises(InputError, match="pixels wide"):
        View.around(TRIP.lon, TRIP.lat, size_px=100_000)


def test_a_one_way_street_has_an_arrow_that_points_its_way(tmp_path):
    def arrow(oneway):
        street = maps.Map()
        street.road([(0, 400), (800, 400)], oneway=oneway)
        city = read_city(street.write(tmp_path / f"{oneway}.osm.pbf"))
        return np.argwhere((pixels(city, one_ways=True) != pixels(city)).any(axis=2))

    assert not len(arrow("no"))
    for oneway, side in (("yes", 1), ("-1", -1)):
        down, across = (arrow(oneway) + 0.5 - VIEW.size_px / 2).T
        assert side * across[np.abs(down) > 2].mean() > 0  # the barbs are at the front


def test_land_far_from_every_road_is_grey(town):
    view = View.around(*maps.degrees([-2000, 800], [0, 800]))
    plain, edged = (pixels(town, view=view, map_edge=edge) for edge in (False, True))
    x, y = (axis.astype(int) for axis in view.pixels(*maps.degrees([-1500, -100, 450], [450] * 3)))
    assert (plain[y, x] != edged[y, x]).any(axis=1).tolist() == [True, False, False]
    assert is_unmapped(town, *maps.degrees([-1500, -100], [450, 450])).tolist() == [True, False]
