"""trajmllm in `fit` and `evaluate`: a few labelled trips to refine its prompt by."""

import time
from dataclasses import replace
from numbers import Integral
from typing import Any, cast

import numpy as np
import polars as pl

from waylore._core.display import log
from waylore.analysis.asking import adjusted, as_model, channels, initial_consultant, one_channel
from waylore.analysis.consultant import Consultant
from waylore.analysis.fitting import Fitted, fit_engines, record_of
from waylore.analysis.model import Model
from waylore.analysis.options import Refining
from waylore.analysis.scoring import in_words, prepare, question_names, usable_trips
from waylore.engines import ASKING_ENGINE
from waylore.engines.trajcogn.config import TrajCognConfig
from waylore.engines.trajmllm.refining import Lesson, refine
from waylore.errors import InputError
from waylore.tasks import Dataset, Task, TrainingData, UnsuitedError
from waylore.tasks.mode.labels import labelled_legs

_FEWEST_EXAMPLES = 4
_EXAMPLES, _ROUNDS = 10, 3


def check_options(task: Task[Any, Any], options: Refining) -> None:
    """Refuse what is wrong before any long work."""
    for channel in channels(options):
        channel.check()
    if _amounts(options, 0)[0] and options.get("import_replies"):
        raise InputError("--rounds needs a model to ask, not --import-replies.")
    ungrounded = cast(
        Refining, {k: v for k, v in options.items() if k not in ("ground", "cascade")}
    )
    adjusted(initial_consultant(task), ungrounded, lambda: Model.unfitted(task))


def fit_prompt(task: Task[Any, Any], data: Dataset, options: Refining, seed: int) -> Model:
    """Refine the prompt on a few of the usable trips. It needs no more unless it is grounded."""
    channel = one_channel(options)
    check_options(task, options)
    rounds, examples = _amounts(options, _ROUNDS)
    rows, left_out = usable_trips(task, data, _FEWEST_EXAMPLES, seed)
    if left_out:
        log.warning("Left out of the fit: %s.", in_words(left_out))
    known = pool = data.take(rows)

    def classic() -> Model:
        nonlocal pool
        history = prepare(task, data, 0.0, seed).history
        pool = history.validation  # on its training trips, the ground would seem never to err
        return _classic(history)

    consultant = adjusted(_with_modes(initial_consultant(task), known), options, classic)
    model = _refined(replace(consultant, channel=channel), pool, rounds, examples, seed)
    return replace(model, city=data.map)


def panel(
    history: TrainingData[Any, Any], options: Refining, classic: Model | None
) -> dict[str, Fitted]:
    """A model to evaluate for each `llm`, with the shipped prompt unless `rounds` are given."""
    rounds, examples = _amounts(options, 0)
    if options.get("ground", "classic") != "classic":
        raise InputError("Here --ground takes only classic: a model may have seen the test trips.")
    initial = adjusted(
        _with_modes(initial_consultant(history.task), history.train),
        options,
        lambda: classic or _classic(history),
    )
    pool = history.train if initial.ground is None else history.validation
    each, fitted = channels(options), {}
    for channel in each:
        start, consultant = time.perf_counter(), replace(initial, channel=channel)
        model = as_model(consultant)
        if rounds:
            model = _refined(consultant, pool, rounds, examples, history.seed)
        name = ASKING_ENGINE if len(each) == 1 else f"{ASKING_ENGINE} {channel.settings.llm}"
        fitted[name] = Fitted(model, time.perf_counter() - start, pl.DataFrame())
    return fitted


def _amounts(options: Refining, usual_rounds: int) -> tuple[int, int]:
    rounds, examples = options.get("rounds", usual_rounds), options.get("examples", _EXAMPLES)
    for flag, count, least in (("rounds", rounds, 0), ("examples", examples, _FEWEST_EXAMPLES)):
        if not isinstance(count, Integral) or count < least:
            raise InputError(f"--{flag} must be {least} or more, not {count!r}.")
    return rounds, examples


def _classic(history: TrainingData[Any, Any]) -> Model:
    return fit_engines(history, ["classic"], TrajCognConfig())["classic"].model


def _with_modes(consultant: Consultant, known: Dataset) -> Consultant:
    """For mode, the choices are the labels of the user's own trips."""
    if consultant.questioner.task.name != "mode":
        return consultant
    modes = tuple(labelled_legs(known.trips).mode.cast(pl.String).unique().sort())
    if len(modes) == 1:
        raise UnsuitedError(f"mode needs trips in two or more modes, and all are {modes[0]!r}.")
    return replace(consultant, questioner=replace(consultant.questioner, modes=modes))


def _refined(consultant: Consultant, pool: Dataset, rounds: int, examples: int, seed: int) -> Model:
    task = consultant.questioner.task
    if len(pool) < _FEWEST_EXAMPLES:
        raise UnsuitedError(
            f"Refining a grounded prompt needs {_FEWEST_EXAMPLES} trips that the ground has not "
            f"learnt from, a tenth of all, and there are {len(pool)}."
        )
    rows = np.random.default_rng(seed).permutation(len(pool))[:examples]
    halves = [pool.take(half) for half in np.array_split(rows, 2)]
    lessons = []
    for half in halves:
        exam = task.protocol(half, seed)
        items, _ = replace(consultant, cascade=None).items(
            exam.questions, question_names(half, exam)
        )
        lessons.append(Lesson(exam, items))
    log.info("Refining the prompt on %d trips, in up to %d rounds.", len(rows), rounds)
    best, account = refine(
        consultant.questioner, lessons[0], lessons[1], consultant.channel.ask, rounds
    )
    record = record_of(TrainingData(task, halves[0], halves[1], seed)) | {"scores": best.scores[1]}
    return as_model(replace(consultant, questioner=best.questioner, rounds=account), record)
