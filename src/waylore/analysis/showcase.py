"""Choosing the trips that a report shows, and asking the fitted models about them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Ints
from waylore._core.display import counted
from waylore.analysis.evaluation import Evaluation
from waylore.analysis.model import Model
from waylore.engines import Estimator
from waylore.report.cases import Listing, Remark, Showcase, listed_rows
from waylore.tasks import OK, Dataset, Request, find_task

_LISTED = 30
_SIMILAR = 3
_MOST_SEARCHED = {"classic": 300_000, "trajcogn": 3_000}
_FEWEST_FIXES = 4
"""For half of a trip to have a direction."""
_WORDED_TASKS = ("anomaly", "driver", "similar", "mode", "destination", "travel-time")
"""Those that read a trip's own movement come first; travel-time reads only its route."""


@dataclass(frozen=True, eq=False)
class Results:
    """What the main job has found."""

    data: Dataset
    table: pl.DataFrame
    evaluations: dict[str, Evaluation]
    learnt: dict[str, Ints]
    """By task, the trips that its models were fitted or tuned on."""
    seed: int

    def some(self, rows: Ints, most: int) -> Ints:
        """A random few, in random order. A smaller sample is the start of a larger one."""
        return np.random.default_rng(self.seed).permutation(np.sort(rows))[:most]


def listings(results: Results) -> list[Listing]:
    """The oddest trips, the worst matches, the latest arrivals, and some at random."""
    table = results.table.with_row_index("row").filter(pl.col("fixes") > 0)
    score = pl.col("anomaly_score")
    # Each kind of oddity has a ceiling of its own, so the top scores would all be of one kind.
    odd = table.filter(pl.col("anomaly_reason") != "ordinary").sort(
        score.rank("ordinal", descending=True).over("anomaly_reason"), -score, "row"
    )
    # Trips off the map all have a quality of 0, and would hide every route that went wrong.
    worst = table.filter(pl.col("fixes") > 1).sort("quality", -pl.col("fixes").cast(int), "row")
    worst = worst.sort(pl.int_range(pl.len()).over("status"), maintain_order=True)
    late = table.filter(pl.col("duration_s") > pl.col("expected_s_p90")).sort(
        pl.col("expected_s") - pl.col("duration_s"), "row"
    )
    held_out = table.filter("expected_held_out")
    pool = (held_out if len(held_out) else table)["row"].to_numpy()
    sample = pl.DataFrame({"row": results.some(pool, len(pool))})

    def listing(kind: str, title: str, rows: pl.DataFrame, note: str, none: str) -> Listing:
        count = f"{min(len(rows), _LISTED):,} of {len(rows):,}"
        first = rows["row"].head(_LISTED).to_numpy().astype(np.int64)
        return Listing(kind, title, note.format(count) if len(rows) else none, first)

    whose = "trips that the travel-time model never saw" if len(held_out) else "trips"
    return [
        listing(
            "odd",
            "Oddest trips",
            odd,
            "{} odd trips: the highest scores for each reason. A score of 1 or more is odd.",
            "No trip looks odd.",
        ),
        listing(
            "worst",
            "Worst matches",
            worst,
            "{} trips: the lowest quality among those not, partly and wholly matched.",
            "No trip has two fixes.",
        ),
        listing(
            "late",
            "Longest delays",
            late,
            "{} trips that took longer than their expected range.",
            "No timed trip took longer than its expected range.",
        ),
        listing(
            "sample",
            "Sample trips",
            sample,
            f"{{}} {whose}, drawn at random.",
            "No trip has a fix.",
        ),
    ]


def showcase(
    results: Results, lists: list[Listing], remarks: dict[int, list[Remark]], notes: list[str]
) -> Showcase:
    """All that the models have to say of these trips, with trajmllm's remarks and notes."""
    rows, reader = listed_rows(lists), _reader(results)
    destinations = _destinations(results, rows)
    similar, search_note = _similar(results, rows)
    bases = _bases(results, "destination", rows, "No destination model could be fitted.")
    if "destination" in results.evaluations:
        unasked = "The first half of this trip is too short, or too far from a road, to ask from."
        bases = {row: basis if row in destinations else unasked for row, basis in bases.items()}
    return Showcase(
        lists,
        _bases(
            results,
            "travel-time",
            rows,
            "No model could be fitted: this is from speed limits and general rules.",
        ),
        bases,
        destinations,
        similar,
        {} if reader is None else dict(_words(results, reader, rows)),
        None if reader is None else reader.task.name,
        remarks,
        [search_note, *notes],
    )


def _bases(results: Results, task: str, rows: Ints, unfitted: str) -> dict[int, str]:
    if task not in results.evaluations:
        return dict.fromkeys(rows.tolist(), unfitted)
    found, bases = results.evaluations[task], {}
    model = f"The model ({found.best.engine})"
    learnt, tested = np.isin(rows, results.learnt[task]), np.isin(rows, found.test_rows)
    for row, was_learnt, was_tested in zip(rows.tolist(), learnt, tested, strict=True):
        if was_learnt:
            bases[row] = f"{model} had seen this trip while learning, which flatters it."
        elif was_tested:
            bases[row] = f"{model} had not seen this trip."
        else:
            bases[row] = (
                f"{model} was neither fitted nor scored on trips like this one. "
                f"Left out: {', '.join(found.left_out)}."
            )
    return bases


def _destinations(results: Results, rows: Ints) -> dict[int, dict[str, Any]]:
    """From the first half of each trip, matched alone."""
    trips = results.data.trips
    rows = rows[trips.fix_counts[rows] >= _FEWEST_FIXES]
    if "destination" not in results.evaluations or not len(rows):
        return {}
    shown = trips.fix_counts[rows] // 2
    prefixes = results.data.with_trips(
        trips.select(rows, *ragged.spans(trips.offsets[rows], shown))
    )
    answers = results.evaluations["destination"].best.respond(prefixes, Request("any"))
    answers = answers.with_columns(row=rows, shown=shown).filter(status=OK)
    return {answer["row"]: answer for answer in answers.iter_rows(named=True)}


def _similar(results: Results, rows: Ints) -> tuple[dict[int, list[tuple[int, float]]], str]:
    data, found = results.data, results.evaluations.get("similar")
    model = (
        Model.unfitted(find_task("similar"))
        if found is None
        else found.models.get("classic", found.best)
    )
    among = np.sort(results.some(np.arange(len(data)), _MOST_SEARCHED[model.engine]))
    scope = "all" if len(among) == len(data) else "a random"
    note = (
        f"Similar trips were sought among {scope} {counted(len(among), 'trip')}, by {model.engine}."
    )
    # Positions are asked for, not ids; and one match more, as a trip may find itself.
    among = among[data.trips.fix_counts[among] > 0]
    asked = model.task.ask(data.take(rows), Request(among=data.take(among), top=_SIMILAR + 1))
    answered, answers = (
        rows[(asked.table["status"] == OK).to_numpy()],
        model.answer(asked.questions),
    )
    similar = {}
    for row, (matches, scores) in zip(
        answered.tolist(), answers.select("matches", "scores").rows(), strict=True
    ):
        pairs = zip(among[matches].tolist(), scores, strict=True)
        similar[row] = [pair for pair in pairs if pair[0] != row][:_SIMILAR]
    return similar, note


def _reader(results: Results) -> Model | None:
    """A trajcogn model, if any was fitted, whether or not it was the best."""
    fitted = (results.evaluations.get(task) for task in _WORDED_TASKS)
    return next(
        (one.models["trajcogn"] for one in fitted if one and "trajcogn" in one.models), None
    )


def _words(results: Results, model: Model, rows: Ints) -> Iterator[tuple[int, pl.DataFrame]]:
    reader, request = model.members[0].answerer, Request("any", results.data.take(rows[:2]))
    assert isinstance(reader, Estimator)
    for row in rows.tolist():
        questions = model.task.ask(results.data.take(np.array([row])), request).questions
        words = reader.explain(questions).words if len(questions) == 1 else None
        if words is not None and len(words):
            yield row, words
