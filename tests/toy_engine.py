"""An engine in one module: a ratio, for the toy task and for travel time."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from waylore.engines import Config, Engine, Estimator, option


@dataclass(frozen=True)
class RatioConfig(Config):
    stretch: float = option(1.0, "A factor on every answer.")


@dataclass
class ReachRatio(Estimator):
    ratio: float
    column = "reach"

    @staticmethod
    def size(questions):
        return questions

    @classmethod
    def fit(cls, training, config):
        sizes, answers = cls.size(training.train_set.questions), training.train_set.answers
        return cls(config.stretch * float(np.sum(answers) / np.sum(sizes)))

    def predict(self, questions):
        return pl.DataFrame({self.column: self.size(questions) * self.ratio})

    def save(self, folder):
        (folder / "ratio.txt").write_text(repr(self.ratio))

    @classmethod
    def load(cls, folder):
        return cls(float((folder / "ratio.txt").read_text()))


class TimeRatio(ReachRatio):
    column = "seconds"

    @staticmethod
    def size(questions):
        return questions.routes.length_m


ENGINE = Engine("ratio", {"reach": ReachRatio, "travel-time": TimeRatio}, RatioConfig)
