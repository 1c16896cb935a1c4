"""Checkpoints and pretraining in the cache, with damaged files, full disks and eviction."""

import errno
import logging
import os
import time
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModel

import waylore as wl
from tests.backbones import narrow_backbone
from waylore._io.cache import cache_folder
from waylore.cli import main
from waylore.engines.common import checkpoints
from waylore.engines.trajcogn import training
from waylore.engines.trajcogn.training import Trainer
from waylore.model.blending import EarlyStopping
from waylore.tasks import Dataset
from waylore.tasks.travel_time import TASK
from waylore.workflows.demo.simulator import HELSINKI


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return narrow_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="module")
def few(simulation, helsinki):
    return wl.match(simulation.trips.take(np.arange(80)), helsinki)


@pytest.fixture
def fit(few, backbone):
    def fit(**options):
        options = {"engine": "trajcogn", "steps": 5, "pretraining_steps": 2} | options
        return wl.fit("travel-time", few, backbone=backbone, **options)

    return fit


@pytest.fixture
def steps(monkeypatch, tmp_path):
    """The steps taken, with a new cache and a checkpoint after each. [None] interrupts a run."""
    taken, real = [], Trainer._train_step

    def learn(trainer, rows):
        if taken[:1] == [None] and trainer.step == 3:
            taken.clear()
            raise KeyboardInterrupt
        taken.append(trainer.step)
        real(trainer, rows)

    monkeypatch.setattr(Trainer, "_train_step", learn)
    monkeypatch.setattr(training, "CHECKPOINT_EVERY_S", 0)
    monkeypatch.setenv("WAYLORE_CACHE", str(tmp_path / "cache"))
    return taken


def interrupt(fit, steps):
    steps[:] = [None]
    with pytest.raises(KeyboardInterrupt):
        fit()


def fill_disk(monkeypatch):
    def write(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write)


@pytest.mark.parametrize(
    ("kind", "redone"), [("training", [0, 1, 2, 3, 4]), ("pretraining", [0, 1, 3, 4])]
)
def test_only_the_work_of_a_damaged_file_is_redone(kind, redone, fit, steps, few):
    expected = fit().predict(few)
    interrupt(fit, steps)
    [path] = (cache_folder() / kind).glob("*.weights")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert fit().predict(few).equals(expected)
    assert steps == redone


def test_a_full_disk_stops_no_run_and_spoils_no_checkpoint(fit, steps, monkeypatch):
    interrupt(fit, steps)
    [path] = (cache_folder() / "training").glob("*.weights")
    before = path.read_bytes()
    fill_disk(monkeypatch)
    monkeypatch.setattr(training, "discard_checkpoint", lambda _: None)
    fit()
    assert steps == [3, 4]
    assert path.read_bytes() == before


def test_a_model_that_could_not_be_saved_is_not_trained_again(
    few, backbone, steps, tmp_path, monkeypatch
):
    few.fix_table().select("trip_id", "time", "lon", "lat").write_parquet(tmp_path / "t.parquet")
    words = [
        "fit",
        "travel-time",
        tmp_path / "t.parquet",
        "--map",
        HELSINKI,
        "-o",
        tmp_path / "model",
    ]
    words += ["--engine=trajcogn", "--steps=3", "--backbone", backbone]
    real = wl.Model.save

    def save(model, path):
        with monkeypatch.context() as patch:
            fill_disk(patch)
            real(model, path)

    for saving, code in ((save, "2"), (real, "0")):
        monkeypatch.setattr(wl.Model, "save", saving)
        with pytest.raises(SystemExit, match=code):
            main(list(map(str, words)))
    assert steps == [0, 1, 2]
    assert wl.load(tmp_path / "model").engine == "trajcogn"
    assert not list((cache_folder() / "training").glob("*.weights"))


def test_the_cache_keeps_what_was_used_last(tmp_path, monkeypatch):
    def left(**ages_s):
        for digit, age_s in ages_s.items():
            (path := tmp_path / f"{digit * 64}.weights").write_bytes(bytes(100))
            os.utime(path, (time.time() - age_s,) * 2)
        checkpoints.write_checkpoint(new := tmp_path / "new.weights", b"")
        new.unlink()
        return "".join(sorted(path.name[0] for path in tmp_path.iterdir()))

    (tmp_path / "notes.txt").touch()
    os.utime(tmp_path / "notes.txt", (0, 0))
    assert left(a=1e3, b=1e4, c=1e5, d=1e7) == "abcn"
    monkeypatch.setattr(checkpoints, "MAX_BYTES", 250)
    assert left() == "abn"
    assert left(d=1, e=2, f=3) == "defn"  # other runs may be using these


def test_a_fit_loads_its_backbone_once(fit, steps, monkeypatch):
    def load(*arguments, real=AutoModel.from_pretrained, **options):
        loaded.append(model := real(*arguments, **options))
        return model

    loaded = []
    monkeypatch.setattr(AutoModel, "from_pretrained", load)
    fit()
    assert len(loaded) == 1


def test_only_auto_without_steps_can_stop_it_early(fit, few, steps, monkeypatch, caplog):
    def keep_training(_, model):
        seen.append(model.predict(questions))
        return len(seen) < 2

    seen, questions = [], TASK.ask(Dataset(few), TASK.options()).questions
    monkeypatch.setattr(training, "CHECKPOINT_EVERY_S", 600)
    monkeypatch.setattr(EarlyStopping, "keep_training", keep_training)
    with caplog.at_level(logging.INFO, "waylore"):
        fit(engine="auto", steps=None, pretraining_steps=None, budget="1h")
    assert "`pretraining_steps=2` `steps=40` " in caplog.text
    assert not seen[0].equals(seen[1])
    fit(engine="auto", steps=21)
    assert steps[-1] == 20
    fit(steps=None, budget="1h")
    assert len(seen) == 2
