import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

import waylore as wl
from tests.mirror import Reply
from waylore.cli import main
from waylore.datasets import download, porto

PATH = f"/{porto.ARCHIVE}"
HEADER = (
    '"TRIP_ID","CALL_TYPE","ORIGIN_CALL","ORIGIN_STAND","TAXI_ID","TIMESTAMP","DAY_TYPE",'
    '"MISSING_DATA","POLYLINE"\n'
)
TABLE = (
    HEADER
    + "".join(
        f'"{n + 1}620000589","C","","","20000589","{1372636858 + n}","A","False","{line}"\n'
        for n, line in enumerate(["[[-8.618,41.141],[-8.619,41.142]]"] * 299 + ["[]"])
    )
).encode()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def nested(members, method=zipfile.ZIP_DEFLATED):
    return zipped({"solution.csv": "no", "train.csv.zip": zipped(members, method)})


ARCHIVE = nested({"train.csv": TABLE})
HALF = len(ARCHIVE) // 2


def run(line, code=0):
    with pytest.raises(SystemExit) as stopped:
        main(line.split())
    assert stopped.value.code == code


@pytest.mark.parametrize("framing", ["length", "chunked", "close"])
def test_the_result_can_be_inspected(server, capsys, framing):
    server.files[f"/uci{PATH}"] = Reply(ARCHIVE, framing=framing)
    run(f"download porto --mirror {server.url}/uci/")
    printed = capsys.readouterr()
    assert printed.out == "porto.csv\n"
    assert "CC BY 4.0" in printed.err
    assert " MB" in printed.err
    assert os.listdir() == ["porto.csv"]  # noqa: PTH208
    run("inspect porto.csv --json")
    assert json.loads(capsys.readouterr().out)["rows_kept"] == 598


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Reply(status=404), "404 Not Found"),
        (Reply(status=503), "503 Service Unavailable"),
        (Reply(ARCHIVE, status=206), "206"),
        (Reply(status=302, headers={"Location": PATH}), "redirects"),
        (Reply(ARCHIVE, cut=HALF), "broke before the end"),
        (Reply(ARCHIVE, cut=HALF, framing="chunked"), "broke before the end"),
        (Reply(ARCHIVE, cut=HALF, framing="close"), "damaged or incomplete"),
        (Reply(ARCHIVE, cut=HALF, stall=True), "nothing came for 1 s"),
        (Reply(b"<html>", headers={"Content-Type": "text/html; charset=utf-8"}), "sign in"),
        (Reply(b"<html>Welcome to the hotel</html>"), "another kind of file"),
        (Reply(b""), "another kind of file"),
        (Reply(ARCHIVE[:HALF] + bytes(8) + ARCHIVE[HALF + 8 :]), "damaged"),
        (Reply(zipped({"test.csv": TABLE})), "holds no train.csv.zip"),
        (Reply(nested({"train.csv": bytes(2_000_000)})), "would unpack to more than 1.0 MB"),
        (Reply(nested({"train.csv": TABLE}, zipfile.ZIP_BZIP2)), "unusual"),
        (Reply(ARCHIVE + bytes(2_000_000), framing="chunked"), "larger than 1.0 MB"),
    ],
)
def test_a_failure_leaves_the_old_file_alone(server, monkeypatch, reply, message):
    monkeypatch.setattr(download, "STALL_S", 1 if reply.stall else 60)
    for limit in ("MOST_TABLE_BYTES", "MOST_ARCHIVE_BYTES", "ARCHIVE_BYTES"):
        monkeypatch.setattr(porto, limit, 1_000_000)
    server.files[PATH] = reply
    (old := Path("old.csv")).write_text("mine")
    with pytest.raises(wl.UnavailableError, match=message):
        wl.download_porto(old)
    assert list(Path().iterdir()) == [old]
    assert old.read_text() == "mine"


def test_a_member_cannot_choose_its_path(server, tmp_path):
    server.files[PATH] = nested({"../../../train.csv": TABLE, "../other": "x"})
    path = wl.download_porto("a/b/c")
    assert path == Path("a/b/c/porto.csv")
    assert [one for one in tmp_path.rglob("*") if one.is_file()] == [tmp_path / path]


def test_only_a_named_file_is_replaced(server):
    mine = Path("porto.csv")
    server.files[PATH] = Reply(ARCHIVE, then=lambda: mine.write_text("mine"))
    for _ in ("saved during the download", "there before it"):
        with pytest.raises(wl.OutputError, match="there already"):
            wl.download_porto()
        assert mine.read_text() == "mine"
    assert len(server.seen) == 1
    assert wl.download_porto(mine).read_bytes() == TABLE
    with pytest.raises(wl.OutputError, match=r"ends in \.csv"):
        wl.download_porto("porto.parquet")


def test_a_small_disk_is_refused_first(server, monkeypatch):
    server.files[PATH] = Reply(ARCHIVE, framing="chunked")
    usage = shutil.disk_usage(".")._replace(free=1_000_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(wl.OutputError, match=r"needs 2\.5 GB, and its disk has 1\.0 GB"):
        wl.download_porto()
    assert not list(Path().iterdir())


def test_a_mirror_is_a_web_address_whose_password_stays_private(server):
    for mirror in ("files/here", "file:///data", "http://", "http://[", ""):
        with pytest.raises(wl.InputError, match="web address"):
            wl.download_porto(mirror=mirror)
    with pytest.raises(wl.UnavailableError, match="404") as raised:
        wl.download_porto(mirror=server.url.replace("//", "//me:secret@"))
    assert "secret" not in str(raised.value)
    assert "Authorization" in server.seen[0][2]


def command(server):
    return [sys.executable, "-m", "waylore", "download", "porto", "--mirror", server.url]


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_stopped_run(server, name):
    server.files[PATH] = Reply(ARCHIVE, cut=HALF, stall=True)
    (old := Path("old.csv")).write_text("mine")
    with subprocess.Popen(
        [*command(server), "-o", old],
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a background job's is off
    ) as child:
        while not list(Path().glob(".*/**/outer.zip")):
            assert child.poll() is None
            time.sleep(0.01)
        child.send_signal(signal.Signals[name])
    assert child.returncode != 0
    assert old.read_text() == "mine"
    if name == "SIGKILL":
        assert list(Path().glob("[!.]*")) == [old]
        server.files[PATH] = ARCHIVE
        wl.download_porto(old)
    assert list(Path().iterdir()) == [old]


def test_a_disk_that_fills_while_unpacking(server):
    resource = pytest.importorskip("resource")
    server.files[PATH] = ARCHIVE
    (old := Path("old.csv")).write_text("mine")
    done = subprocess.run(
        [*command(server), "-o", old],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(TABLE) // 2,) * 2),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert "Make room" in done.stderr
    assert list(Path().iterdir()) == [old]
    assert old.read_text() == "mine"
