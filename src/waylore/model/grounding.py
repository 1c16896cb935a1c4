"""Estimators that join a chat model with a cheaper model, its ground."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import polars as pl

from waylore._core.display import log
from waylore._io.files import PathLike
from waylore.engines.base import Explanation
from waylore.engines.chat import AddHints, ChatBackend, ChatConfig, ChatEstimator, Item, Refinement
from waylore.model.pipeline import Pipeline
from waylore.tasks import TrainingData


class GroundedConfig(NamedTuple):
    """What `Grounded.fit` wraps."""

    inner: type[ChatEstimator]
    config: ChatConfig
    ground: Pipeline


@dataclass(frozen=True, eq=False)
class Grounded(ChatEstimator):
    """Puts the ground's answer into each request of the inner estimator."""

    inner: ChatEstimator
    ground: Pipeline

    @classmethod
    def fit(
        cls,
        training: TrainingData[Any, Any],
        config: GroundedConfig,
        /,
        add_hints: AddHints | None = None,
    ) -> Self:
        """The ground must not have learnt from `training.validation`."""
        hints = partial(_with_hints, config.ground)
        return cls(config.inner.fit(training, config.config, hints), config.ground)

    @property
    def backend(self) -> ChatBackend:  # type: ignore[override]
        return self.inner.backend

    @property
    def refinement(self) -> Refinement | None:  # type: ignore[override]
        return self.inner.refinement

    def answer(self, questions: Any, items: Sequence[Item]) -> pl.DataFrame:
        hints, asked = self._select(questions, items)
        return self._merge(self.inner.answer(questions, asked), asked, hints)

    def export(self, questions: Any, items: Sequence[Item], output: PathLike) -> list[Path]:
        asked = self._select(questions, items)[1] if items else []
        return self.inner.export(questions, asked, output)

    def converse(
        self, questions: Any, items: Sequence[Item], follow_ups: Sequence[str]
    ) -> tuple[pl.DataFrame, Explanation]:
        hints, asked = self._select(questions, items)
        answer, explanation = self.inner.converse(questions, asked, follow_ups)
        return self._merge(answer, asked, hints), explanation

    def _select(self, questions: Any, items: Sequence[Item]) -> tuple[pl.DataFrame, list[Item]]:
        """The ground's answers to all questions, and the items to put to the chat model."""
        hints = self.ground.estimator.predict(questions)
        return hints, _hinted(items, hints)

    def _merge(self, answers: pl.DataFrame, asked: list[Item], hints: pl.DataFrame) -> pl.DataFrame:
        return answers

    def save(self, folder: Path) -> None:
        """The ground is a model of its own, which the caller saves beside this folder."""
        self.inner.save(folder)

    def settings(self) -> dict[str, Any]:
        return self.inner.settings() | {"ground": "fitted" if self.ground.record else "priors"}

    def prompt_digest(self) -> str:
        return self.inner.prompt_digest()


@dataclass(frozen=True, eq=False)
class Cascade(Grounded):
    """Asks the chat model only about trips that the ground scores at `threshold` or more."""

    threshold: float
    engine: str
    """The inner estimator's, for the column `answered_by`."""

    def _select(self, questions: Any, items: Sequence[Item]) -> tuple[pl.DataFrame, list[Item]]:
        hints, hinted = super()._select(questions, items)
        passes = (hints[self._column] >= self.threshold).to_list()
        return hints, [item for item in hinted if passes[item.position]]

    def _merge(self, answers: pl.DataFrame, asked: list[Item], hints: pl.DataFrame) -> pl.DataFrame:
        log.info("The cascade asked about %s of %s trips.", f"{len(asked):,}", f"{len(hints):,}")
        # The trips asked about stay above the rest, in the order that the chat model gives.
        answers = answers.with_columns(
            pl.col(self._column) + self.threshold,
            answered_by=pl.lit(self.engine),
            position=pl.Series([item.position for item in asked], dtype=pl.UInt32),
        )
        rest = (
            hints.select(name for name in answers.columns if name in hints.columns)
            .with_row_index("position")
            .join(answers, "position", "anti")
            .with_columns(answered_by=pl.lit(self.ground.name))
        )
        return pl.concat([answers, rest], how="diagonal_relaxed").sort("position").drop("position")

    @property
    def _column(self) -> str:
        return str(self.ground.task.cascade_column)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"cascade": self.threshold}


def wrap(
    inner: ChatEstimator, engine: str, ground: Pipeline | None, cascade: float | None
) -> ChatEstimator:
    """The estimator with whichever wrapper these ask for."""
    if ground is None:
        return inner
    return Grounded(inner, ground) if cascade is None else Cascade(inner, ground, cascade, engine)


def _hinted(items: Sequence[Item], hints: pl.DataFrame) -> list[Item]:
    rows = hints.rows(named=True)
    return [item._replace(hint=rows[item.position]) for item in items]


def _with_hints(ground: Pipeline, questions: Any, items: Sequence[Item]) -> list[Item]:
    return _hinted(items, ground.estimator.predict(questions))
