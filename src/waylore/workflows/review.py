"""The part of `analyze` that asks a chat model: a review of the top detours, and a few trials."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from waylore._core.display import counted, log
from waylore.engines.base import Engine
from waylore.engines.chat import ChatConfig, ChatEstimator, items_named
from waylore.errors import InputError
from waylore.evaluation.results import Evaluation
from waylore.evaluation.run import in_order
from waylore.evaluation.scoring import score_all
from waylore.model.chat_fitting import fit_chat
from waylore.model.fitting import Fitted, Plan
from waylore.model.model import Model
from waylore.model.pipeline import Pipeline
from waylore.tasks import OK, Task, TrainingData, all_tasks
from waylore.tasks.cards import TripList
from waylore.workflows.results import Results

_PAID_SAMPLE, _REVIEWED = 10, 30
_COLUMNS = {"review_score": "score", "review_verdict": "verdict", "review_reason": "reasoning"}


@dataclass(frozen=True, eq=False)
class SampleReview:
    """A chat engine that is asked about a few trips for each task, under one limit on cost."""

    engine: Engine
    config: ChatConfig
    sample: int
    """The test trips to score it on, for each task; none unless the engine was named."""
    reviewed: int
    """The most detours to review."""

    def with_verdicts(self, results: Results) -> Results:
        """With the `_COLUMNS` in the table of trips, null where a trip was not reviewed."""
        task = next(one for one in all_tasks() if one.cascade_column and self.engine.answers(one))
        table = results.table.with_columns(row=np.arange(len(results.table)))
        lists = (one for one in task.trip_lists(table) if one.name == task.report_text.listing)
        rows = next((one.rows[: self.reviewed] for one in lists), np.arange(0))
        data = results.data.take(rows)
        asked = task.ask(data, task.standalone_options(data))
        rows = rows[(asked.table["status"] == OK).to_numpy()]
        hints = table[rows].select(**task.trip_columns).rows(named=True)
        items = [item._replace(hint=hints[item.position]) for item in items_named(asked.ids)]
        log.info("Asking %s to review %s.", self.engine.name, counted(len(rows), "detour"))
        answers = cast(ChatEstimator, self._model(task, results).chat).review(
            asked.questions, items
        )
        if len(failures := answers["failure"].drop_nulls()):
            log.warning("%s had no review: %s", counted(len(failures), "detour"), failures[0])
        verdicts = answers.select(**_COLUMNS).with_columns(row=rows)
        table = table.join(verdicts, "row", "left", maintain_order="left").drop("row")
        return replace(results, table=table)

    def evaluations(self, results: Results) -> dict[str, Evaluation]:
        """For each task that it answers, every engine on the same few test trips."""
        if not self.sample:
            return {}
        trips = counted(self.sample, "trip")
        log.info("Asking %s about up to %s for each task.", self.engine.name, trips)
        return {
            f"{name} (sample)": self._evaluation(results, found)
            for name, found in results.evaluations.items()
            if self.engine.answers(found.task)
        }

    def answers(
        self, results: Results, lists: Sequence[TripList], notes: list[str]
    ) -> dict[int, list[tuple[str, str]]]:
        """Its answers and reasoning for the first trips of the lists. Adds notes on which."""
        answers: dict[int, list[tuple[str, str]]] = {}
        tasks = {one.report_text.listing: one for one in all_tasks() if self.engine.answers(one)}
        for listing in lists:
            rows, task = listing.rows[: self.sample], tasks.get(listing.name)
            if task is None or task.cascade_column or not len(rows):  # that list is reviewed
                continue
            table = self._model(task, results).tabulate(
                results.data.take(rows), task.standalone_options(results.data)
            )
            for row, answer in zip(rows.tolist(), table.iter_rows(named=True), strict=True):
                texts = f"No answer on {task.name}: {answer['status']}.", ""
                if answer["status"] == OK:
                    texts = task.answer_text(answer), answer["reasoning"]
                answers.setdefault(row, []).append(texts)
            notes.append(
                f"{self.engine.name} ({self.config.backend.settings.llm}) was asked about "
                f"{task.name} for the first {len(rows):,} under {listing.title}."
            )
        return answers

    def _model(self, task: Task[Any, Any], results: Results) -> Pipeline:
        """A pipeline with the default prompt, which takes only label names from training trips."""
        known = results.data.take(results.learnt.get(task.name, np.arange(0)))
        training = TrainingData(task, known, known, results.seed)
        return fit_chat(training, self.engine, self.config, {})

    def _evaluation(self, results: Results, whole: Evaluation) -> Evaluation:
        task, rows = whole.task, results.sample_rows(whole.test_rows, self.sample)
        fit_s = {score.engine: score.fit_s for score in whole.scores}
        models = {name: model for name, model in whole.models.items() if name in fit_s}
        models[self.engine.name] = Model(self._model(task, results))
        fitted = {name: Fitted(one.pipeline, fit_s.get(name, 0)) for name, one in models.items()}
        test, main = results.data.take(rows), task.protocol_names[0]
        return replace(
            whole,
            scores=score_all(task, test, main, {}, in_order(fitted), results.seed),
            models=models,
            trips=whole.trips | {"test": len(rows)},
            test_rows=rows,
        )


def sample_review(plan: Plan, sample: int | None, is_named: bool) -> SampleReview | None:
    """The plan's chat engine, if any. Unless it `is_named`, it only reviews detours."""
    for engine in plan.engines:
        if isinstance(config := plan.configs[engine.name], ChatConfig):
            config = replace(config, refines=False)
            config.check_ready()
            scored = (sample or _PAID_SAMPLE) if is_named else 0
            return SampleReview(engine, config, scored, sample or _REVIEWED)
    if sample is not None:
        raise InputError("Here `sample=` is only for a chat model: name one with `llm=`.")
    return None
