import gzip

import pytest

from waylore.city import read_city
from waylore.errors import InputError

ROAD = '<nd ref="{}"/><nd ref="{}"/><tag k="highway" v="primary"/></way>'


def xml(mark, prologue=""):
    nodes = [f'<node id="{n}" lat="50" lon="10.00{n}"/>' for n in (1, 2, 3)]
    return f"""{prologue}<osm version="0.6">{"".join(nodes)}
        <node id="4" lat="50" lon="10.004" {mark}/>
        <way id="4" action="modify" visible="true">{ROAD.format(1, 2)}
        <way id="-2" {mark}>{ROAD.format(2, 3)}
        <way id="3">{ROAD.format(3, 4)}</osm>""".encode()


@pytest.mark.parametrize("mark", ["action='delete'", 'visible="false"'])
@pytest.mark.parametrize(("name", "pack"), [("map.osm", bytes), ("map.osm.gz", gzip.compress)])
def test_deleted_elements_are_gone(tmp_path, mark, name, pack):
    (tmp_path / name).write_bytes(pack(xml(mark)))
    assert set(read_city(tmp_path / name).way_ids) == {4}


@pytest.mark.parametrize("prologue", ['<!DOCTYPE osm [<!ENTITY a "b">]>', "<<"])
def test_a_faulty_file_with_deletions_is_refused(tmp_path, prologue):
    (tmp_path / "map.osm").write_bytes(xml('action="delete"', prologue))
    with pytest.raises(InputError, match="Cannot read"):
        read_city(tmp_path / "map.osm")
