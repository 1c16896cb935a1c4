"""A user's script, for a launcher to start several times. Each process records what it did."""

import json
import os
import signal
import sys
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
from safetensors.torch import save_file

import waylore as wl
from tests.journeys import labelled_trips
from waylore._core import processes
from waylore.cli import main
from waylore.engines.common import checkpoints
from waylore.engines.trajcogn import network, training
from waylore.engines.trajcogn.prompts import PromptDataset
from waylore.engines.trajcogn.training import Trainer
from waylore.workflows.demo.simulator import HELSINKI, simulate

COMPACT = ("travel-time", "destination", "similar", "driver")
RUNS = {task: {"task": task} for task in ("similar", "driver", "anomaly")} | {
    "paper": {"task": "destination", "preset": "paper", "steps": 2, "pretraining_steps": 1}
}
KILLED = {"task": "travel-time", "steps": 9, "pretraining_steps": 0}
KILLED_AT = 6


def some_trips(city):
    return wl.match(simulate(city, 100).trips, city)


def fit(matched, backbone, task, **options):
    """A model, and how many examples this process learnt from."""
    learnt, real = [], PromptDataset.batch

    def batch(prompts, rows, formats):
        learnt.append(len(rows) * torch.is_grad_enabled())
        return real(prompts, rows, formats)

    options = {"engine": "trajcogn", "steps": 4, "pretraining_steps": 2} | options
    trips = labelled_trips(30) if task == "mode" else matched
    with (
        patch.object(PromptDataset, "batch", batch),
        patch.object(network, "precision", lambda: torch.float32),
        # The weights of the last step, whether or not validation would choose them.
        patch.object(Trainer, "_validate", _always_better(Trainer._validate)),
    ):
        return wl.fit(task, trips, backbone=backbone, **options), sum(learnt)


def compact_weights(matched, task):
    with (
        patch("waylore.engines.trajcogn.compact.network.precision", lambda: torch.float32),
        patch.object(Trainer, "_validate", _always_better(Trainer._validate)),
    ):
        model = wl.fit(task, matched, engine="trajcogn", steps=2, pretraining_steps=2)
    parts = vars(model.pipeline.estimator)
    networks = [parts["head"], *(parts[one].network for one in ("fixes", "routes") if one in parts)]
    return dict(torch.nn.ModuleList(networks).state_dict())


def _always_better(validate):
    def wrapped(trainer, may_be_best=True):
        trainer.best_score = float("inf")
        validate(trainer, may_be_best)

    return wrapped


def _command(*words):
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        try:
            main(list(map(str, words)))
        except SystemExit as end:
            return {"code": end.code, "out": out.getvalue(), "err": err.getvalue()}


def _commands(matched, own):
    trips = own / "trips.parquet"
    matched.fix_table().select("trip_id", "time", "lon", "lat").write_parquet(trips)
    given, options = (trips, "--map", HELSINKI), ("--steps", 1)
    return {
        "fit": _command("fit", "travel-time", *given, *options, "-o", own / "fit"),
        "evaluate": _command("evaluate", "travel-time", *given, *options, "--exam=driven route"),
        "classic": _command(
            "fit", "travel-time", *given, "--engine=classic", "-o", own / "classic"
        ),
        "predict": _command(
            "predict", "travel-time", *given, "--model", own / "fit", "-o", own / "eta.csv"
        ),
    }


def _listening():
    found = (psutil.Process(pid).net_connections() for pid in (os.getpid(), os.getppid()))
    return [one.laddr.ip for some in found for one in some if one.status == psutil.CONN_LISTEN]


def _run(folder, backbone):
    rank, matched = processes.rank(), some_trips(wl.read_city(HELSINKI))
    own, notes = folder / str(rank), {"pid": os.getpid(), "learnt": {}, "steps": []}
    own.mkdir()
    with patch.object(checkpoints, "write_entry", wraps=checkpoints.write_entry) as write_entry:
        for name, options in RUNS.items():
            model, notes["learnt"][name] = fit(matched, backbone, **options)
            save_file(model.pipeline.estimator.weights, own / f"{name}.safetensors")
    model.save(own / "model")
    notes["kept"] = write_entry.call_count
    for task in COMPACT:
        save_file(compact_weights(matched, task), own / f"compact-{task}.safetensors")

    real = time.monotonic  # the second process's clock races, so its own budget is gone at once
    with patch.object(time, "monotonic", lambda: real() * (1 + 1000 * rank)):
        model = wl.fit("travel-time", matched, engine="trajcogn", backbone=backbone, budget=1)
    notes["timed"] = model.pipeline.estimator.steps

    with suppress(wl.InputError):
        fit(matched, backbone, "driver", seed=rank)
        notes["seeds"] = "accepted"
    notes |= {"commands": _commands(matched, own), "listening": _listening()}

    def learn(trainer, rows, real=Trainer._train_step):
        notes["steps"].append(trainer.step)
        if notes["steps"] == [0, 1, 2]:
            raise KeyboardInterrupt
        if trainer.step == KILLED_AT:
            (own / "notes.json").write_text(json.dumps(notes))
            torch.distributed.barrier()  # the checkpoint and all notes are written
            if rank:
                os.kill(os.getpid(), signal.SIGKILL)
        real(trainer, rows)

    training.CHECKPOINT_EVERY_S = 0
    for _ in range(2):
        with patch.object(Trainer, "_train_step", learn), suppress(KeyboardInterrupt):
            fit(matched, backbone, **KILLED)


if __name__ == "__main__":
    _run(*map(Path, sys.argv[1:]))
