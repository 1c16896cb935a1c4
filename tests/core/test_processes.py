import signal
import subprocess
import sys

import pytest

import waylore as wl
from tests import maps
from tests.faults.disasters import exit_code, forked


def test_a_fork_after_loading_fails_at_once_with_the_remedy(tmp_path):
    path = maps.write_grid(tmp_path / "grid.osm.pbf")
    city, trips = wl.read_city(path), maps.trips_through([(0, 0), (200, 0)])

    def child():
        signal.alarm(20)
        for call in (
            lambda: wl.read_city(path),
            lambda: wl.read_trips(tmp_path / "trips.csv"),
            lambda: wl.match(trips, city),
            lambda: trips.take([0]),
            lambda: wl.load(tmp_path),
            lambda: wl.write_table(trips.table, tmp_path / "out.csv"),
        ):
            with pytest.raises(wl.UnavailableError, match=r'get_context\("spawn"\)'):
                call()

    assert exit_code(forked(child)) == 0


@pytest.mark.parametrize(
    "module",
    [
        "ctrl_c()",
        "try: ctrl_c()\nexcept KeyboardInterrupt: raise ImportError",
        "class A:\n  def __del__(self): ctrl_c()\nA()\nfor _ in range(999): time.sleep(0.01)",
    ],
)
def test_ctrl_c_while_a_module_loads_prints_nothing(tmp_path, module):
    start = "import signal, time\ndef ctrl_c(): signal.raise_signal(signal.SIGINT)\n"
    (tmp_path / "typer.py").write_text(start + module)
    done = subprocess.run(
        [sys.executable, "-m", "waylore", "--help"],
        cwd=tmp_path,
        capture_output=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (done.returncode, done.stderr) == (130, b"")
