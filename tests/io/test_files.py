from pathlib import Path

import pytest

from waylore import OutputError
from waylore._io.files import whole_file, whole_folder


def fill(folder, content="a model", **files):
    with whole_folder(folder, content) as staged:
        for name, text in files.items():
            (staged / name).write_text(text)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name[0] != "."}


def fail_half_way(writing, name=""):
    with writing as staged:
        (staged / name).write_text("half")
        raise KeyboardInterrupt


def test_a_failed_write_leaves_the_old_output_and_no_scratch_files(tmp_path):
    fill(tmp_path / "out", a="old")
    (tmp_path / "table.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        fail_half_way(whole_folder(tmp_path / "out", "a model"), "a")
    with pytest.raises(KeyboardInterrupt):
        fail_half_way(whole_file(tmp_path / "table.csv"))
    assert contents(tmp_path / "out") == {"a": "old"}
    assert (tmp_path / "table.csv").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "table.csv"]


def test_a_folder_of_the_users_is_never_replaced(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(OutputError, match="did not write"):
        fill(tmp_path, a="new")
    assert contents(tmp_path) == {"thesis.tex": "years of work"}


def test_our_own_folder_is_replaced_but_what_the_user_added_stays(tmp_path):
    out = tmp_path / "out"
    fill(out, a="old", b="old")
    (out / "notes").write_text("mine")
    fill(out, a="new")
    fill(out, a="newer")
    assert contents(out) == {"a": "newer", "notes": "mine"}
    with pytest.raises(OutputError, match="move it first"):
        fill(out, notes="ours")
    assert contents(out) == {"a": "newer", "notes": "mine"}


def test_the_current_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OutputError, match="current folder"):
        fill(Path(), a="new")


def test_results_of_another_kind_are_not_lost(tmp_path):
    fill(tmp_path / "out", "matches", fixes="old")
    fill(tmp_path / "out", "an analysis", fixes="new", report="new")
    for content in ("a model", "matches"):
        with pytest.raises(OutputError, match="holds an analysis"):
            fill(tmp_path / "out", content, fixes="newer")
    assert contents(tmp_path / "out") == {"fixes": "new", "report": "new"}


def test_a_folder_with_a_damaged_receipt_is_not_replaced(tmp_path):
    fill(tmp_path / "out", a="old")
    (tmp_path / "out" / ".waylore.json").write_text("{")
    with pytest.raises(OutputError, match="did not write"):
        fill(tmp_path / "out", a="new")
