"""The part of `analyze` that asks a chat model about a few trips."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from waylore._core.display import counted, log
from waylore.engines.base import Engine
from waylore.engines.chat import ChatConfig
from waylore.evaluation.results import Evaluation
from waylore.evaluation.run import in_order
from waylore.evaluation.scoring import score_all
from waylore.model.fitting import Fitted, fit_chat
from waylore.model.model import Model
from waylore.model.pipeline import Pipeline
from waylore.tasks import OK, Task, TrainingData, all_tasks
from waylore.tasks.cards import TripList
from waylore.workflows.results import Results


@dataclass(frozen=True, eq=False)
class SampleReview:
    """A chat engine that is asked about a few trips for each task, under one limit on cost."""

    engine: Engine
    config: ChatConfig
    sample: int

    def evaluations(self, results: Results) -> dict[str, Evaluation]:
        """For each task that it answers, every engine on the same few test trips."""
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
            if task is None or not len(rows):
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
