"""Two real processes under `accelerate launch`, against one."""

import ipaddress
import json
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests import launched
from tests.backbones import narrow_backbone
from waylore._core import processes
from waylore.engines.trajcogn.hardware import device

LAUNCH = [
    *(sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"),
    *("--main_process_port=0", "--rdzv_backend=c10d", "--rdzv_conf=store_type=file"),
]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return narrow_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="module")
def matched(helsinki):
    return launched.some_trips(helsinki)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, backbone, matched):
    """The script's output. It ends with the kill of its second process."""
    folder = tmp_path_factory.mktemp("launch")
    settings = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "HF_HUB_OFFLINE": "1"}
    ended = subprocess.run(
        [*LAUNCH, "-m", "tests.launched", folder, backbone],
        env=os.environ | settings | {"TMPDIR": str(folder)},
        cwd=Path(launched.__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert ended.returncode
    assert "SIGKILL" in ended.stderr, ended.stderr
    return folder


@pytest.fixture(scope="module")
def notes(folder):
    return [json.loads((folder / rank / "notes.json").read_text()) for rank in "01"]


def assert_same_training(found, expected):
    """Adam turns a gradient that is all rounding into a whole step, so a few weights may differ."""
    apart = torch.cat([(found[name] - expected[name]).abs().ravel() for name in expected])
    assert (apart > 1e-6).float().mean() < 0.005


@pytest.mark.parametrize("run", launched.RUNS)
def test_two_processes_each_do_half_and_get_the_model_of_one(run, folder, notes, matched, backbone):
    first, second = (load_file(folder / rank / f"{run}.safetensors") for rank in "01")
    assert all(first[name].equal(second[name]) for name in first)
    model, learnt = launched.fit(matched, backbone, **launched.RUNS[run])
    assert_same_training(first, model.pipeline.estimator.weights)
    assert first["head.second.weight"].any()
    shares = [note["learnt"][run] for note in notes]
    assert sum(shares) == learnt
    assert shares[0] == pytest.approx(learnt / 2, rel=0.1)  # a batch may be odd


@pytest.mark.parametrize("task", launched.COMPACT)
def test_the_same_holds_for_the_default_preset(task, folder, matched):
    first, second = (load_file(folder / rank / f"compact-{task}.safetensors") for rank in "01")
    assert all(first[name].equal(second[name]) for name in first)
    assert_same_training(first, launched.compact_weights(matched, task))


def test_only_the_main_process_writes(folder, notes):
    assert notes[0]["pid"] != notes[1]["pid"]
    assert notes[0]["kept"] > notes[1]["kept"] == 0
    for output in ("model", "fit", "classic", "eta.csv"):
        assert (folder / "0" / output).exists()
        assert not (folder / "1" / output).exists()
    for name, main in notes[0]["commands"].items():
        assert main["code"] == 0
        assert main["out"]
        assert ("this runs in one" in main["err"]) == (name in ("classic", "predict"))
        assert notes[1]["commands"][name] == {"code": 0, "out": "", "err": ""}


def test_the_main_process_decides_when_the_budget_is_spent(notes):
    assert notes[0]["timed"] == notes[1]["timed"]


def test_processes_with_different_inputs_are_refused(notes):
    assert not any("seeds" in note for note in notes)


def test_nothing_listens_beyond_loopback(notes):
    for note in notes:
        assert note["listening"]
        assert all(ipaddress.ip_address(address).is_loopback for address in note["listening"])


def test_a_kill_ends_both_and_the_run_can_be_resumed(notes, matched, backbone, caplog):
    assert not any(psutil.pid_exists(note["pid"]) for note in notes)
    assert notes[0]["steps"] == notes[1]["steps"] == [0, 1, 2, 2, 3, 4, 5, 6]  # once already
    with caplog.at_level(logging.INFO, "waylore"):
        resumed, whole = (launched.fit(matched, backbone, **launched.KILLED)[0] for _ in range(2))
    assert caplog.text.count(f"interrupted run from step {launched.KILLED_AT}.") == 1
    assert_same_training(*(model.pipeline.estimator.weights for model in (resumed, whole)))


def test_alone_hides_the_launcher_from_the_calling_thread_only(monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    before = dict(os.environ)
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()  # the thread starts outside `alone`
        with processes.alone():
            assert (processes.count(), processes.rank()) == (1, 0)
            assert (other.submit(processes.count).result(), dict(os.environ)) == (2, before)
            assert device().type == "cpu"
    assert (processes.count(), processes.rank()) == (2, 1)
    assert not torch.distributed.is_initialized()
