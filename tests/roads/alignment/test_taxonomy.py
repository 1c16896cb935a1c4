import csv
import re

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from waylore.errors import InputError
from waylore.roads.alignment.taxonomy import (
    FHWA_MEANINGS,
    HIGHWAY_MEANINGS,
    Term,
    read_taxonomy,
    spelling_key,
)

WANTED = (Term("Main road", "Wide, fast"), Term("01", "Ruelle étroite"))


def read(tmp_path, content):
    path = tmp_path / "classes.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_taxonomy(path)


@pytest.mark.parametrize(
    "text",
    [
        'label,description\nMain road,"Wide, fast"\n01,Ruelle étroite\n',
        "label,description\nMain road,Wide, fast\n01,Ruelle étroite",
        "\ufeffLabel;Description\r\nMain road;Wide, fast\r\n;\r\n01;Ruelle étroite\r\n",
        "Ours, 2024\n\nMEANING\tid\tClass\nWide, fast\t1\tMain road\nRuelle étroite\t2\t01",
        'label, meaning\n Main road , "Wide,\nfast"\n# small\nlabel,meaning\n01,Ruelle étroite',
        "label,description,,\nMain road,Wide, fast,\n01,Ruelle étroite,,\n01,Ruelle étroite,,\n",
        "| label | description |\n|---|---|\n| Main road | Wide, fast |\n| 01 | Ruelle étroite |\n",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == WANTED


def test_labels_need_no_descriptions(tmp_path):
    plain = (Term("fast food", ""), Term("Total", ""), Term("NA", ""), Term("Bars, pubs", ""))
    assert read(tmp_path, "category\nfast food\nTotal\nNA\nBars, pubs\n") == plain
    assert read_taxonomy(["fast food", "Total", None, "NA", float("nan"), "Bars, pubs"]) == plain


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Main road,Wide\nLane,Narrow\n", "needs the header label,description"),
        ("", "needs the header"),
        ("label,description\n", "no labels"),
        ("label,description\nLane,Narrow\nLANE,Short\n", "describes 'LANE' twice"),
        ("label,description\n,Narrow\n", "no label"),
        ("description,label\nWide, fast,Main road\n", "more cells than the header"),
        ("label,text\nLane,Narrow\n", "which of its columns"),
        ('label,description\nLane,"Narrow\nRoad,Wide\n', "quote mark"),
        ("label,description\nRuelle,étroite\n".encode("cp1252"), "not UTF-8"),
        pytest.param(b"x" * 1_000_001, "limit of 1 MB", id="large"),
    ],
)
def test_a_doubtful_file_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_other_mistakes():
    with pytest.raises(InputError, match="neither a CSV file nor one of fhwa, osm"):
        read_taxonomy("fwha")
    with pytest.raises(InputError, match="dict"):
        read_taxonomy(pl.DataFrame({"label": ["a"]}))


CELLS = st.text("aé中 ,;\t|\"'\n=", max_size=12)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, cells, separator):
    rows = [(f"c{number}x{label}", meaning) for number, (label, meaning) in enumerate(cells)]
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("label", "description"), *rows])
    assert read_taxonomy(path) == tuple(Term(*(" ".join(c.split()) for c in row)) for row in rows)


def test_spellings_fall_together_and_different_labels_do_not():
    assert len(set(map(spelling_key, ["Minor Arterial", "MINOR_ARTERIAL", "minor-arterial"]))) == 1
    assert spelling_key("01") == spelling_key("1.0")
    assert len(set(map(spelling_key, ["A", "A+", "A-", "1.1", "1-1", "11", "-1", "1"]))) == 8


def test_the_built_in_lists_share_no_phrase():
    def phrases(meanings):
        texts = (re.findall(r"[\w-]+", text.lower()) for text in meanings.values())
        return {tuple(words[n : n + 4]) for words in texts for n in range(len(words) - 3)}

    assert not phrases(HIGHWAY_MEANINGS) & phrases(FHWA_MEANINGS)
