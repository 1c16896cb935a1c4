"""Transport mode: walk, bike, bus, car or train, or the user's own labels.

A question is one leg, without its label, user or id.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Ints, f1_by_label
from waylore._core.display import log
from waylore._core.options import option
from waylore.city import City
from waylore.tasks.base import (
    OK,
    Exclusions,
    Protocol,
    QuestionSet,
    ReportText,
    Split,
    Task,
    TaskOptions,
    TrainingData,
    UnsuitableDataError,
    statuses,
)
from waylore.tasks.dataset import Dataset
from waylore.tasks.legs import find_legs
from waylore.trips import Trips
from waylore.trips.clock import as_datetimes

_MOST_MODES = 50
_FEWEST_USERS = 4
_VALIDATION_SHARE = 0.1

MODES = ("walk", "bike", "bus", "car", "train")
UNKNOWN = "unknown"
_GEOLIFE_FEWEST_FIXES = 20
_ABSTAINS = (pl.col("mode").cast(pl.String) == UNKNOWN) & pl.col("probability").is_null()
"""With a probability, `unknown` is one of the user's own labels."""


class LabelledLegs(NamedTuple):
    """Runs of fixes with one mode label and a duration above zero."""

    trip: Ints
    start: Ints
    fixes: Ints
    mode: pl.Series


def labelled_legs(trips: Trips) -> LabelledLegs:
    """Whole trips; or, where labels came fix by fix, each run of one label."""
    trip: Ints = np.flatnonzero(trips.fix_counts)
    start = trips.offsets[trip]
    if trips.fix_mode is None:
        unknown = pl.repeat(None, len(trips), dtype=pl.String, eager=True)
        mode = trips.table.get_column("mode", default=unknown).gather(trip)
    else:
        changes = np.flatnonzero(trips.fix_mode.ne_missing(trips.fix_mode.shift()).to_numpy())
        start = np.union1d(start, changes)
        trip = np.searchsorted(trips.offsets, start, side="right") - 1
        mode = trips.fix_mode.gather(start)
    if mode.dtype in (pl.Categorical, pl.Enum):
        mode = mode.cast(pl.String)
    fixes = np.diff(start, append=len(trips.time))
    kept = mode.is_not_null().to_numpy() & (trips.time[start + fixes - 1] > trips.time[start])
    return LabelledLegs(trip[kept], start[kept], fixes[kept], mode.filter(kept).alias("mode"))


def mode_names(legs: LabelledLegs) -> tuple[str, ...]:
    """The distinct labels as text, sorted. A single one is refused."""
    names = tuple(legs.mode.cast(pl.String).unique().sort())
    if len(names) == 1:
        raise UnsuitableDataError(
            f"mode needs trips in two or more modes, and all are {legs.mode[0]!r}."
        )
    return names


def _codes(values: pl.Series) -> Ints:
    """A number from 0 for each distinct value; the missing ones share the last."""
    ranks = values.cast(pl.String).rank("dense")
    return np.asarray(ranks.fill_null(values.n_unique()).to_numpy(), np.int64) - 1


def _group_split(
    groups: Ints, legs: LabelledLegs, test_share: float, random: np.random.Generator
) -> Split:
    counts = np.zeros((groups.max() + 1, legs.mode.n_unique()), np.int64)
    np.add.at(counts, (groups[legs.trip], _codes(legs.mode)), 1)
    free, shares = np.ones(len(counts), bool), (test_share, _VALIDATION_SHARE)
    test, validation = (
        _draw_groups(counts, free, share * counts.sum(), random) for share in shares
    )
    return Split(*(np.flatnonzero(side[groups]) for side in (free, validation, test)))


def _draw_groups(counts: Ints, free: Bools, wanted: float, random: np.random.Generator) -> Bools:
    """Take groups out of `free` to make up about `wanted` legs; `counts` is [groups, modes].

    The groups left for training keep every mode, and at least half of the legs.
    """
    sizes, left, drawn = counts.sum(axis=1), counts[free].sum(axis=0), np.zeros(len(free), bool)
    fewest_left, size = left.sum() / 2, 0
    shuffled = random.permutation(np.flatnonzero(free))
    # First random groups that bring the size nearer; then, if it is far short, the smallest.
    by_size = shuffled[np.argsort(sizes[shuffled], kind="stable")]
    for order, enough, overshoot in ((shuffled, wanted, 0.5), (by_size, wanted / 2, 0)):
        for group in order:
            if size >= enough:
                break
            rest = left - counts[group]
            nearer = size + overshoot * sizes[group] <= wanted
            if free[group] and nearer and rest.all() and rest.sum() >= fewest_left:
                free[group], drawn[group], left, size = False, True, rest, size + sizes[group]
    return drawn


@dataclass(frozen=True)
class ModeOptions(TaskOptions):
    """Whether each track is one leg."""

    legs: bool = option(False, "Cut tracks into legs first.")
    lines: bool = False
    """Whether each leg has its line."""

    @property
    def cuts_logs(self) -> bool:
        return not self.legs

    def for_layer(self) -> Self:
        return replace(self, lines=True) if self.legs and not self.lines else self


@dataclass(frozen=True, eq=False)
class ModeQuestions:
    """Legs of two or more timed fixes, numbered in order, and the map if there is one."""

    legs: Trips
    map: City | None

    def __len__(self) -> int:
        return len(self.legs)


def _places(legs: Trips, with_lines: bool) -> list[pl.Series]:
    """Where each leg starts and ends, and perhaps its line."""
    ends = ("start", legs.at_start), ("end", legs.at_end)
    axes = ("lon", legs.lon), ("lat", legs.lat)
    found = [pl.Series(f"{end}_{axis}", at(values)) for end, at in ends for axis, values in axes]
    if not with_lines:
        return found
    import shapely

    owners = ragged.owners(legs.offsets)
    lines = shapely.linestrings(legs.lon, legs.lat, indices=owners) if len(legs) else []
    return [*found, pl.Series("geometry", list(shapely.to_wkb(lines)), pl.Binary)]


def _questions(data: Dataset, starts: Ints, counts: Ints) -> ModeQuestions:
    trips = data.trips
    offsets, fixes = ragged.spans(starts, counts)
    table = pl.DataFrame({"trip_id": np.arange(len(starts))})
    columns = trips.lon[fixes], trips.lat[fixes], trips.time[fixes]
    owners = np.searchsorted(trips.offsets, starts, side="right") - 1
    zones = None if trips.zones is None else trips.zones.gather(owners)
    legs = Trips(table, offsets, *columns, trips.time[starts], trips.timezone, zones=zones)
    if "accuracy_m" in trips.fix_values:
        legs = replace(legs, fix_values={"accuracy_m": trips.fix_values["accuracy_m"][fixes]})
    return ModeQuestions(legs, data.map)


def _unanswerable(trips: Trips) -> Exclusions:
    return {"fewer than two fixes": trips.fix_counts < 2, "no times": ~(trips.duration_s > 0)}


def with_unknown(predictions: pl.DataFrame, unknown: Bools) -> pl.DataFrame:
    """No probability for these legs, and the mode `unknown`, or null if labels are not text."""
    name = UNKNOWN if predictions["mode"].dtype == pl.String else None
    return predictions.with_columns(
        pl.when(pl.Series(~unknown)).then(column).otherwise(pl.lit(other)).alias(column)
        for column, other in (("mode", name), ("probability", None))
    )


def mode_errors(actual: pl.Series, predicted: pl.Series) -> pl.DataFrame:
    """Per-sample errors, with true and predicted modes encoded by the same integers.

    A null prediction is wrong, and is no class of its own in the F1 scores.
    """
    both = pl.concat([actual.cast(pl.String), predicted.cast(pl.String)])
    codes = both.rank("dense").cast(pl.Int64).fill_null(-1)
    true, given = codes[: len(actual)], codes[len(actual) :]
    return pl.DataFrame(
        {"actual": actual, "correct": true == given, "_actual": true, "_predicted": given}
    )


class Mode(Task[ModeQuestions, pl.Series]):
    """Predictions have `mode` and its `probability`."""

    name = "mode"
    headline = "accuracy_pct"
    higher_is_better = True
    needs_map = False
    columns = ("mode",)
    options = ModeOptions
    fewest_trips = 10
    report_text = ReportText(
        "Travel mode",
        "Legs labelled correctly",
        "The travel mode is right for {} of legs.",
        "{:.1f}%",
        "The baseline always names the commonest mode.",
        on_first_screen=True,
    )

    def exclusions(self, data: Dataset) -> Exclusions:
        trips = data.trips
        legs = labelled_legs(trips)
        labelled = np.bincount(legs.trip, minlength=len(trips)) > 0
        exclusions = {**_unanswerable(trips), "no mode label": ~labelled}
        # Scores on GeoLife can be compared with others' only if the same legs are left out.
        if trips.reading.inferred.get("layout", "").startswith("GeoLife"):
            usual = legs.trip[legs.mode.is_in(MODES).to_numpy()]
            exclusions["in a rare mode"] = np.bincount(usual, minlength=len(trips)) == 0
            exclusions[f"under {_GEOLIFE_FEWEST_FIXES} fixes"] = (
                trips.fix_counts < _GEOLIFE_FEWEST_FIXES
            )
        return exclusions

    def split(self, data: Dataset, test_share: float, seed: int) -> Split:
        """By user, since people repeat their journeys; with too few users, by trip."""
        legs, table = labelled_legs(data.trips), data.trips.table
        count = len(mode_names(legs))
        if count > _MOST_MODES or count > len(legs.mode) / 2:
            raise UnsuitableDataError(
                f"There are {count:,} different modes in {len(legs.mode):,} legs. mode learns up "
                f"to {_MOST_MODES}, from several legs each; name their column with "
                '`columns={"mode": NAME}`.'
            )
        random = np.random.default_rng(seed)
        users = _codes(table["driver"]) if "driver" in table.columns else np.zeros(1, int)
        if users.max() + 1 >= _FEWEST_USERS:
            split = _group_split(users, legs, test_share, random)
            if len(split.validation) and (len(split.test) or not test_share):
                return split
        why = "Too few users to keep some apart" if users.max() else "No users to keep apart"
        log.warning("%s, so mode is split by trip: expect lower scores for other people.", why)
        return _group_split(np.arange(len(data)), legs, test_share, random)

    def ask(self, data: Dataset, options: ModeOptions) -> QuestionSet[ModeQuestions]:
        trips = data.trips
        table, rows = statuses(data, _unanswerable(trips))
        if not options.legs:
            return QuestionSet(table, _questions(data, trips.offsets[rows], trips.fix_counts[rows]))
        usable = data.with_trips(trips.take(rows))
        legs, time = find_legs(usable.trips), usable.trips.time
        found = pl.DataFrame(
            {
                "row": rows[legs.trip],
                "leg": np.arange(len(legs.trip)) - np.searchsorted(legs.trip, legs.trip) + 1,
                "start": as_datetimes(time[legs.start]),
                "end": as_datetimes(time[legs.start + legs.fixes - 1]),
                "fixes": legs.fixes,
                "ended_by": legs.ended_by,
            }
        )
        questions = _questions(usable, legs.start, legs.fixes)
        found = found.with_columns(_places(questions.legs, options.lines))
        status = pl.col("status")
        still = (status == OK) & pl.col("leg").is_null()
        table = (
            table.with_columns(row=np.arange(len(table)))
            .join(found, "row", "left", maintain_order="left_right")
            .with_columns(
                status=pl.when(still).then(pl.lit("only stays and gaps")).otherwise(status)
            )
        )
        return QuestionSet(table.drop("row"), questions)

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[ModeQuestions, pl.Series]:
        legs = labelled_legs(data.trips)
        table, questions = data.trips.table, _questions(data, legs.start, legs.fixes)
        users = _codes(table["driver"])[legs.trip] if "driver" in table.columns else None
        return Protocol("", questions, legs.mode, legs.trip, groups=users)

    def errors(
        self, protocol: Protocol[ModeQuestions, pl.Series], predictions: pl.DataFrame
    ) -> pl.DataFrame:
        if "probability" in predictions.columns:
            predictions = predictions.select(
                pl.when(_ABSTAINS).then(None).otherwise("mode").alias("mode")
            )
        errors = mode_errors(protocol.answers, predictions["mode"])
        return errors if protocol.groups is None else errors.with_columns(_group=protocol.groups)

    def present(self, table: pl.DataFrame, options: ModeOptions, data: Dataset) -> pl.DataFrame:
        if "probability" not in table.columns:
            return table
        thin = pl.when(_ABSTAINS).then(pl.lit("too little evidence"))
        return table.with_columns(status=thin.otherwise("status"))

    def metrics(self, errors: pl.DataFrame) -> dict[str, float]:
        actual, predicted = errors["_actual"].to_numpy(), errors["_predicted"].to_numpy()
        f1, legs = f1_by_label(actual, predicted)
        return {
            "accuracy_pct": float(100 * np.sum(actual == predicted) / len(errors)),
            "macro_f1": float(f1.mean()),
            "weighted_f1": float(np.average(f1, weights=legs)),
        }

    def baselines(
        self, training: TrainingData[ModeQuestions, pl.Series]
    ) -> dict[str, Callable[[ModeQuestions], pl.DataFrame]]:
        shares = training.train_set.answers.value_counts(name="probability", normalize=True)
        commonest = shares.sort("probability", "mode", descending=[True, False]).head(1)
        return {"commonest mode": lambda asked: commonest[np.zeros(len(asked), np.int64)]}

    def label_columns(self, data: Dataset) -> list[pl.Series]:
        legs = labelled_legs(data.trips)
        return [legs.mode, pl.Series(legs.start), pl.Series(legs.fixes)]


TASK = Mode()
