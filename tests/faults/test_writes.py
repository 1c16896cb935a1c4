import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import polars as pl
import pytest

from tests import maps
from tests.faults.disasters import exit_code, forked, kills, room_for
from tests.language.asking import questions
from waylore import OutputError
from waylore._io import files
from waylore._io.files import check_folder, whole_file, whole_folder
from waylore._io.tables import write_table
from waylore.city import read_city
from waylore.cli import app, main
from waylore.language import Reply, jsonl
from waylore.language.jsonl import Corpus

TABLE = pl.DataFrame(np.random.default_rng(0).random((2000, 2)).round(5), ["lon", "lat"])


def write(path, text):
    with whole_file(path) as staged:
        staged.write_text(text)


def fill(folder, text):
    with whole_folder(folder, "a model") as staged:
        for name in ("shared", text):
            (staged / name).write_text(text)


def shown(folder):
    return {path.name: path.read_text() for path in folder.glob("[!.]*")}


def hidden(folder):
    return list(folder.glob(".*"))


def test_a_kill_at_any_step_leaves_the_old_file_or_the_new(tmp_path):
    out = tmp_path / "out"
    steps = kills(tmp_path, lambda: write(out, "old"), lambda: write(out, "new"))
    assert {out.read_text() for _ in steps} == {"old", "new"}


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_step_leaves_the_old_folder_or_the_new(tmp_path, monkeypatch, can_exchange):
    out, seen, gaps = tmp_path / "out", set(), 0
    if not can_exchange:
        monkeypatch.setattr(files, "_exchange", lambda *_: False)
    fill(out, "old")
    (out / "notes").write_text("mine")
    for _ in kills(tmp_path, lambda: fill(out, "old"), lambda: fill(out, "new")):
        gaps += not out.exists()
        check_folder(out, "a model")
        seen.add(age := (out / "shared").read_text())
        assert shown(out) == {"shared": age, age: age, "notes": "mine"}
    assert seen == {"old", "new"}
    assert bool(gaps) != can_exchange


def test_a_killed_export_never_shows_its_first_file_beside_those_of_another(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_REQUESTS", 1)
    first, requests = tmp_path / "f.jsonl", questions(5)

    def export(part):
        jsonl.export_requests(requests[part], first)
        return shown(tmp_path)

    old, new = export(slice(3)), export(slice(3, 5))
    assert (len(old), len(new)) == (3, 2)
    for _ in kills(tmp_path, lambda: export(slice(3)), lambda: export(slice(3, 5))):
        assert not first.exists() or shown(tmp_path) in (old, new)
        files.sweep(tmp_path)
        assert shown(tmp_path) in (old, new)


def test_a_live_runs_scratch_is_left_and_a_dead_ones_swept(tmp_path):
    def stall():
        with whole_file(tmp_path / "slow") as staged:
            staged.write_text("half")
            time.sleep(60)

    child = forked(stall)
    while not list(tmp_path.glob(".*/new/slow")):
        time.sleep(0.01)
    write(tmp_path / "other", "text")
    alive = hidden(tmp_path)
    os.kill(child, signal.SIGKILL)
    exit_code(child)
    write(tmp_path / "other", "text")
    assert (len(alive), hidden(tmp_path)) == (1, [])


def test_another_machines_scratch_is_swept_only_when_old(tmp_path):
    (theirs := tmp_path / ".waylore-scratch-elsewhere-1" / "new").mkdir(parents=True)
    write(tmp_path / "out", "text")
    assert theirs.exists()
    os.utime(theirs.parent, (0, 0))
    write(tmp_path / "out", "text")
    assert not hidden(tmp_path)


def test_runs_that_write_one_folder_leave_one_whole_result(tmp_path):
    out = tmp_path / "out"
    runs = [forked(lambda n=name: [fill(out, n) for _ in range(40)]) for name in "abc"]
    assert [exit_code(run) for run in runs] == [0, 0, 0]
    last = (out / "shared").read_text()
    assert (shown(out), hidden(tmp_path)) == ({"shared": last, last: last}, [])


def test_sigterm_clears_up(tmp_path):
    def stall():
        with whole_file(tmp_path / "out") as staged:
            staged.write_text("half")
            signal.raise_signal(signal.SIGTERM)

    def command():
        app.build_app = lambda *_, **__: stall()
        with pytest.raises(SystemExit, match="143"):
            main([])

    assert exit_code(forked(command)) == 0
    assert not list(tmp_path.iterdir())


def test_a_private_file_stays_private(tmp_path):
    (tmp_path / "out").touch(0o600)
    write(tmp_path / "out", "text")
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("suffix", ["csv", "parquet", "geojson"])
@pytest.mark.parametrize("share", [0, 0.5, 0.9999])
def test_a_failed_write_is_one_message_and_keeps_the_old_table(tmp_path, suffix, share):
    out = tmp_path / f"out.{suffix}"
    write_table(TABLE, out)
    old = out.read_bytes()
    message = f"^Cannot write {out}: File too large"
    with pytest.raises(OutputError, match=message), room_for(int(share * len(old))):
        write_table(TABLE, out)
    assert (out.read_bytes(), hidden(tmp_path)) == (old, [])


def test_a_failed_write_inside_a_folder_is_named_as_it_would_be(tmp_path):
    out = tmp_path / "out"
    fill(out, "old")
    with (
        pytest.raises(OutputError, match=f"^Cannot write {out}/t.parquet: "),
        room_for(9000),
        whole_folder(out, "a model") as staged,
    ):
        write_table(TABLE, staged / "t.parquet")
    assert shown(out) == {"shared": "old", "old": "old"}


def test_another_error_is_not_taken_for_a_full_disk(tmp_path):
    with pytest.raises(FileNotFoundError), whole_file(tmp_path / "out"):
        (tmp_path / "input").read_text()


def test_no_room_to_convert_a_map_is_not_taken_for_damage(tmp_path, cache):
    path = maps.write_grid(tmp_path / "town.osm")
    with pytest.raises(OutputError, match="Make room"), room_for(100):
        read_city(path)


def test_a_corpus_keeps_only_whole_lines(tmp_path):
    corpus, (one, two) = Corpus(path := tmp_path / "corpus.jsonl", "model"), questions(2)
    corpus.add(one, Reply("0"))
    old = path.read_bytes()
    with pytest.raises(OutputError, match=path.name), room_for(len(old) + 50):
        corpus.add(two, Reply("1"))
    assert path.read_bytes() == old


def test_a_command_on_a_full_disk_exits_with_2_and_keeps_the_old_output(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=64k none {disk}"
    if not shutil.which("unshare") or subprocess.run([*private, mount]).returncode:
        pytest.skip("This system does not let a test mount a small disk of its own.")
    town, trips = maps.write_grid(tmp_path / "town.osm.pbf"), tmp_path / "trips.csv"
    lon, lat = maps.degrees([0, 100, 200, 300], [0, 0, 0, 0])
    pl.DataFrame({"lon": lon, "lat": lat, "time": 1.7e9 + 10 * np.arange(4)}).write_csv(trips)
    script = f"""{mount} && cd {disk} && echo old > out.gpkg
        WAYLORE_CACHE=cache {sys.executable} -m waylore speeds {trips} --map {town} -o out.gpkg
        echo $? && cat out.gpkg && ls -A"""
    run = subprocess.run([*private, script], capture_output=True, text=True)
    assert run.stdout.split() == ["2", "old", "cache", "out.gpkg"]
    assert run.stderr.splitlines()[-1].startswith(f"Error: Cannot write {disk}/out.gpkg: ")
