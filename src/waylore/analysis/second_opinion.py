"""trajmllm in the main job: asked about a few trips only, under one limit on cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import polars as pl

from waylore._core.display import counted, log
from waylore.analysis.asking import as_model, one_channel
from waylore.analysis.consultant import Channel
from waylore.analysis.evaluation import Evaluation
from waylore.analysis.fitting import Fitted
from waylore.analysis.marking import sit_exam
from waylore.analysis.model import Model
from waylore.analysis.options import Refining
from waylore.analysis.prompting import check_options, panel
from waylore.analysis.scoring import question_names
from waylore.analysis.showcase import Results
from waylore.engines import ASKING_ENGINE, ENGINE_TASKS
from waylore.errors import InputError
from waylore.report.cases import Listing, Remark
from waylore.tasks import Request, Task, TrainingData, find_task

SAMPLE = 10
_FOR_ONE_TASK = ("ground", "cascade", "import_replies", "rounds", "examples")
_ASKED_OF = {"odd": "anomaly", "sample": "travel-time"}
"""The task on which each listing's first trips get their reasoning."""


@dataclass(frozen=True, eq=False)
class SecondOpinion:
    """Whom to ask, and about how many trips for each task."""

    options: Refining
    channel: Channel
    sample: int

    @classmethod
    def of(cls, options: Refining, sample: int | None) -> "SecondOpinion":
        """Refuse what is wrong before any long work."""
        if stray := [name for name in _FOR_ONE_TASK if name in options]:
            raise InputError(f"`{stray[0]}` is for one task at a time: use evaluate or predict.")
        if sample is not None and (not isinstance(sample, Integral) or sample < 1):
            raise InputError(f"--sample must be 1 or more, not {sample!r}.")
        check_options(find_task("travel-time"), options)
        return cls(options, one_channel(options), sample or SAMPLE)

    def evaluations(self, results: Results) -> dict[str, Evaluation]:
        """For each task that it answers, every engine on the same few test trips."""
        log.info("Asking trajmllm about up to %s for each task.", counted(self.sample, "trip"))
        return {
            f"{name} (sample)": self._evaluation(results, found)
            for name, found in results.evaluations.items()
            if name in ENGINE_TASKS[ASKING_ENGINE]
        }

    def on(
        self, results: Results, lists: Sequence[Listing]
    ) -> tuple[dict[int, list[Remark]], list[str]]:
        """What it says of the first of the listed trips, and a note on which those are."""
        remarks: dict[int, list[Remark]] = {}
        notes = []
        for listing in lists:
            rows, name = listing.rows[: self.sample], _ASKED_OF.get(listing.kind)
            if name is None or not len(rows):
                continue
            model = self._model(find_task(name), results)
            answers = model.respond(results.data.take(rows), Request())
            for row, answer in zip(rows.tolist(), answers.iter_rows(named=True), strict=True):
                remarks.setdefault(row, []).append(Remark(name, answer))
            notes.append(
                f"trajmllm ({self.channel.settings.llm}) was asked about {name} for the first "
                f"{len(rows):,} under {listing.title}."
            )
        return remarks, notes

    def _model(self, task: Task[Any, Any], results: Results) -> Model:
        """With the shipped prompt, which takes nothing from the history but the names of modes."""
        known = results.data.take(results.learnt["mode"]) if task.name == "mode" else results.data
        history = TrainingData(task, known, known, results.seed)
        consultant = panel(history, self.options, None)[ASKING_ENGINE].model.consultant
        assert consultant is not None
        return as_model(replace(consultant, channel=self.channel))

    def _evaluation(self, results: Results, whole: Evaluation) -> Evaluation:
        task, rows = whole.task, results.some(whole.test_rows, self.sample)
        test, models = (
            results.data.take(rows),
            whole.models | {ASKING_ENGINE: self._model(task, results)},
        )
        if len(whole.models) == 2 and "auto" in whole.models:  # it had one engine to choose from
            del models["auto"]
        fit_s = {score.engine: score.fit_s or 0 for score in whole.scores}
        fitted = {
            name: Fitted(model, fit_s.get(name, 0), pl.DataFrame())
            for name, model in models.items()
        }
        exam = task.protocol(test, results.seed)
        return replace(
            whole,
            scores=sit_exam(task, exam, {}, fitted, question_names(test, exam), results.seed),
            models=models,
            trips=whole.trips | {"test": len(rows)},
            test_rows=rows,
        )
