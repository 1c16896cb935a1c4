import subprocess
import sys

KERNEL = "from waylore._core.jit import kernel\n{}\n@kernel\ndef {}():\n    return {}\n"


def test_a_change_in_a_kernel_of_another_file_is_not_hidden_by_the_cache(tmp_path):
    (tmp_path / "outer.py").write_text(KERNEL.format("from inner import inner", "outer", "inner()"))
    for value in (1, 22):
        (tmp_path / "inner.py").write_text(KERNEL.format("", "inner", value))
        command = [sys.executable, "-c", "import outer; print(outer.outer())"]
        assert int(subprocess.check_output(command, cwd=tmp_path)) == value


SCRIPT = """
from numba.core import event
from waylore._core.jit import lean_kernel

@lean_kernel
def double(value):
    return 2 * value

@lean_kernel
def total(value):
    return double(1) + double(2) + double(value)

with event.install_recorder("numba:compile") as seen:
    print(total(3), sum(each.is_start for _, each in seen.buffer))
"""


def test_a_kernel_is_compiled_once_for_all_constants_and_then_loaded_from_the_cache(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-c", "import script"]
    first, second = (subprocess.check_output(command, cwd=tmp_path, text=True) for _ in range(2))
    assert first.split() == ["12", "2"]
    assert second.split() == ["12", "0"]


FAILING = """
import numpy as np
from waylore._core.jit import kernel

@kernel
def fail(calls):
    calls[0] += 1
    raise OSError

try:
    fail(calls := np.zeros(1, int))
except OSError:
    print(calls[0])
"""


def test_a_kernel_that_raises_is_not_run_again_as_after_a_cache_error(tmp_path):
    (tmp_path / "script.py").write_text(FAILING)
    assert int(subprocess.check_output([sys.executable, "-c", "import script"], cwd=tmp_path)) == 1
