import contextlib

import numpy as np
import osmium
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import maps
from waylore.city import read_city
from waylore.city.osm.pbf import NODE, RELATION, WAY, PrimitiveBlock, find_blocks
from waylore.errors import InputError
from waylore.workflows.demo.simulator import HELSINKI

mutable = osmium.osm.mutable


def by_osmium(path):
    found = []
    for element in osmium.FileProcessor(path):
        if element.is_node():
            content = (element.location.x, element.location.y)
        elif element.is_way():
            content = [node.ref for node in element.nodes]
        else:
            content = [("nwr".index(m.type), m.ref, m.role) for m in element.members]
        found.append((element.id, content, list(map(tuple, element.tags))))
    return found


def by_waylore(path):
    def rows(offsets, items):
        return [items[offsets[row] : offsets[row + 1]] for row in range(len(offsets) - 1)]

    found = []
    for block in (PrimitiveBlock(path, span) for span in find_blocks(path)):
        (offsets, refs), members = block.way_nodes, block.members()
        triples = zip(members.type, members.ref, block.strings(members.role), strict=True)
        contents = {
            NODE: list(zip(*block.locations[1:], strict=True)),
            WAY: rows(offsets, refs.tolist()),
            RELATION: rows(members.offsets, list(triples)),
        }
        for kind, content in contents.items():
            ids, tags = block.ids(kind), block.tags(kind)
            pairs = list(zip(block.strings(tags.key), block.strings(tags.value), strict=True))
            tag_rows = rows(np.searchsorted(tags.owner, np.arange(len(ids) + 1)), pairs)
            found += zip(ids.tolist(), content, tag_rows, strict=True)
    return found


def test_a_real_extract_decodes_as_osmium_reads_it():
    assert by_waylore(HELSINKI) == by_osmium(HELSINKI)


ids = st.integers(-(2**60), 2**60)
texts = st.text("aé街 =", max_size=3)
tags = st.dictionaries(texts.filter(bool), texts, max_size=3)
places = st.tuples(st.floats(-180, 180), st.floats(-90, 90))
members = st.lists(st.tuples(st.sampled_from("nwr"), ids, texts), max_size=3)
elements = st.one_of(
    st.builds(mutable.Node, id=ids, location=places, tags=tags),
    st.builds(mutable.Way, id=ids, nodes=st.lists(ids, max_size=4), tags=tags),
    st.builds(mutable.Relation, id=ids, members=members, tags=tags),
)


@given(
    st.lists(elements, max_size=12),
    st.sampled_from(["pbf", "pbf,pbf_dense_nodes=false", "pbf,pbf_compression=none"]),
)
def test_any_elements_decode_as_osmium_reads_them(tmp_path_factory, elements, options):
    path = maps.write_elements(tmp_path_factory.mktemp("pbf") / "a.osm.pbf", elements, options)
    assert by_waylore(path) == by_osmium(path)


def test_locations_on_ways_stand_in_for_nodes(tmp_path):
    plain, compact = maps.write_grid(tmp_path / "plain.osm.pbf"), tmp_path / "compact.osm.pbf"
    ways = osmium.FileProcessor(plain).with_locations()
    ways = ways.with_filter(osmium.filter.EntityFilter(osmium.osm.WAY))
    maps.write_elements(compact, ways, "pbf,locations_on_ways=true")
    maps.assert_same_city(read_city(compact), read_city(plain))


@pytest.fixture(scope="module")
def uncompressed(tmp_path_factory):
    town = maps.grid(3, 3, signals=True, pois=True)
    town.restriction(1, (0, 0), 4, restriction="no_left_turn")
    ring = town.way([(9, 9), (20, 9), (20, 20), (9, 9)])
    town.relation([("w", ring, "outer")], type="multipolygon", leisure="park")
    path = tmp_path_factory.mktemp("pbf") / "whole.osm.pbf"
    return maps.write_elements(path, town.elements(), "pbf,pbf_compression=none")


@given(st.randoms(use_true_random=False))
def test_damage_to_an_uncompressed_file_gives_a_valid_city_or_an_input_error(uncompressed, random):
    data = bytearray(uncompressed.read_bytes())
    for _ in range(2):
        data[random.randrange(len(data))] = random.randrange(256)
    path = uncompressed.with_name("damaged.osm.pbf")
    path.write_bytes(data)
    with contextlib.suppress(InputError):
        assert (read_city(path).network.length_m > 0).all()


@pytest.mark.parametrize("text", [b"Street 1", b"DenseNodes"], ids=["tag", "header"])
def test_text_that_is_not_utf8_is_refused(uncompressed, tmp_path, text):
    path = tmp_path / "latin1.osm.pbf"
    path.write_bytes(uncompressed.read_bytes().replace(text, b"\xe9" + text[1:]))
    with pytest.raises(InputError, match=r"latin1\.osm\.pbf.*is not UTF-8"):
        read_city(path)
