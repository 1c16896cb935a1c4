import subprocess
import sys

import numpy as np
import pytest

from waylore._core import boosting_process
from waylore._core.boosting import TrainingRows, boost
from waylore.errors import UnavailableError

ROWS = TrainingRows(np.arange(200.0)[:, None], np.arange(200.0))


def train(**settings):
    return boost({"objective": "regression"} | settings, ROWS, None, 3, 0).text


@pytest.fixture
def fake_lightgbm(tmp_path, monkeypatch):
    """A new process imports this code in place of LightGBM."""
    monkeypatch.setattr(boosting_process, "_idle", [])
    monkeypatch.syspath_prepend(tmp_path)
    return (tmp_path / "lightgbm.py").write_text


def test_training_loads_no_openmp_into_the_callers_process():
    code = (
        "import sys, numpy as np; from waylore._core.boosting import boost, TrainingRows; "
        "boost({'objective': 'huber'}, TrainingRows(np.eye(50), np.arange(50.0)), None, 2, 0); "
        "print(*{'lightgbm', 'sklearn'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert (done.stdout.strip(), done.stderr) == (b"", b"")


def test_training_goes_on_after_a_failed_job_and_after_a_kill():
    first = train()
    with pytest.raises(RuntimeError, match="Unknown objective"):
        train(objective="nonsense")
    assert train() == first
    for trainer in boosting_process._idle:
        trainer._process.kill()
        trainer._process.wait()
    assert train() == first


def test_a_missing_openmp_is_named_with_its_package(fake_lightgbm):
    fake_lightgbm("raise OSError('libgomp.so.1: cannot open shared object file')")
    with pytest.raises(UnavailableError, match=r"libgomp1|libomp|VCRedist"):
        train()


def test_a_crash_is_an_error_and_no_hang(fake_lightgbm):
    fake_lightgbm("import os; os._exit(9)")
    with pytest.raises(UnavailableError, match="ended with code 9"):
        train()
