import subprocess
import sys

KERNEL = "from waylore.compiled import kernel\n{}\n@kernel\ndef {}():\n    return {}\n"


def test_a_change_in_a_kernel_of_another_file_is_not_hidden_by_the_cache(tmp_path):
    (tmp_path / "outer.py").write_text(KERNEL.format("from inner import inner", "outer", "inner()"))
    for value in (1, 22):
        (tmp_path / "inner.py").write_text(KERNEL.format("", "inner", value))
        command = [sys.executable, "-c", "import outer; print(outer.outer())"]
        assert int(subprocess.check_output(command, cwd=tmp_path)) == value
