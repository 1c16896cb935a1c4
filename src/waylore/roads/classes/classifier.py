"""A fitted classifier: its judges, and the classes of the roads that it was fitted on."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from waylore._core.arrays import Array, Floats, Ints
from waylore.city import City
from waylore.city.preparation import splitmix64
from waylore.errors import InputError, ModelError
from waylore.roads.classes.customs import as_usual
from waylore.roads.classes.judge import Judge
from waylore.roads.classes.lessons import (
    LOCAL,
    examples,
    lacks_local_streets,
    may_have_local_streets,
)
from waylore.roads.classes.witnesses import corroborated, smoothed
from waylore.roads.features import survey
from waylore.roads.labels import NO_CLASS, is_street, scored_pieces, stretches, tagged_classes

_MEMORY = "known.safetensors"
_HOME_SHARE = 0.1
"""A map of which the training maps had this much is taken to share their customs."""
WHOLE, MAIN = "all-streets", "main-roads"


class TooFewClassesError(InputError):
    """Maps that do not show one class against another."""


@dataclass(frozen=True, eq=False)
class Classifier:
    """Reads no road's `highway` tag on the map that it is asked about."""

    judges: dict[str, Judge]
    """For a map of all streets, and for one of main roads alone, as far as the training allowed."""
    keys: Array
    """Ascending: the pieces whose classes it was given."""
    classes: Ints

    @classmethod
    def fit(
        cls,
        cities: Sequence[City],
        seed: int = 0,
        pieces: Sequence[Ints] | None = None,
        kinds: Sequence[str] = (WHOLE, MAIN),
    ) -> "Classifier":
        """Learn from the `scored_pieces` of each city, or from those of them in `pieces`."""
        for city in cities:
            check_streets(city)
        chosen = [scored_pieces(city) for city in cities] if pieces is None else pieces
        judges = {}
        for kind in kinds:
            lessons = [
                (city, rows[tagged_classes(city)[rows] != LOCAL] if kind == MAIN else rows)
                for city, rows in zip(cities, chosen, strict=True)
                if kind == MAIN or not lacks_local_streets(city)
            ]
            taught = {c for city, rows in lessons for c in np.unique(tagged_classes(city)[rows])}
            if len(taught) > 1:
                names = survey(cities[0]).table.columns
                judges[kind] = Judge.fit(examples(lessons, kind == MAIN, seed), names, seed)
        if not judges:
            raise TooFewClassesError(
                "Learning road classes needs roads of at least two of them: motorway, primary, "
                "secondary, tertiary and local. Give a map whose `highway` tags or class column "
                "use these names, or pass --model. For other classes, use `roads align`."
            )
        return cls(judges, *_memory(cities, chosen))

    def judge(self, city: City) -> Judge:
        """The one for this kind of map."""
        check_streets(city)
        judge = self.judges.get(kind_of(city)) or self.judges.get(WHOLE)
        if judge is None or (not judge.shares[LOCAL] and may_have_local_streets(city)):
            raise ModelError(
                "The model learned from main roads alone, so it would take this map's other "
                "streets for main roads too. Tag some of them as residential, or run `roads fit` "
                "on a map that has local streets and pass it as --model."
            )
        return judge

    def verdicts(self, city: City) -> Floats:
        """[pieces, classes]: probabilities from form and place alone."""
        judge, view = self.judge(city), survey(city)
        probabilities = judge.probabilities(view)
        at_home = np.mean(self._known(city)[is_street(city)] != NO_CLASS) > _HOME_SHARE
        if not at_home and kind_of(city) == WHOLE:
            probabilities = as_usual(probabilities, judge.shares)
        return smoothed(view, probabilities)

    def recalled(self, city: City, verdicts: Floats) -> Floats:
        """The `verdicts`, in the light of what the training maps said of the ways around each."""
        return corroborated(survey(city), verdicts, self._known(city))

    def _known(self, city: City) -> Ints:
        keys = city.derived(_keys)
        place = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where((self.keys[place] == keys) & is_street(city), self.classes[place], NO_CLASS)

    def save(self, folder: Path) -> None:
        folder.mkdir()
        for kind, judge in self.judges.items():
            judge.save(folder / kind)
        (folder / _MEMORY).write_bytes(save({"keys": self.keys, "classes": self.classes}))

    @classmethod
    def load(cls, folder: Path, kinds: list[str]) -> "Classifier":
        return cls(
            {kind: Judge.load(folder / kind) for kind in kinds}, **load_file(folder / _MEMORY)
        )


def kind_of(city: City) -> str:
    """Which judge a map calls for."""
    return MAIN if lacks_local_streets(city) else WHOLE


def repeats(city: City, other: City) -> bool:
    """Whether so much of `other` is also in `city` that it is no test of a model fitted there."""
    return bool(np.isin(other.derived(_keys), city.derived(_keys)).mean() > _HOME_SHARE)


def check_streets(city: City) -> None:
    """Refuse a map on which classes cannot be told."""
    if city.profile != "car":
        raise InputError(f"Road classes need a map read for the car profile, not {city.profile}.")
    if not is_street(city).any():
        raise InputError("The map has only service roads and paths, which have no road class.")


def _keys(city: City) -> Array:
    """A piece's id, ends and name: maps that are not OpenStreetMap's may reuse its ids."""
    network, names = city.network, city.pieces["name"].fill_null("")
    hashes = {name: zlib.crc32(name.encode()) for name in names.unique()}
    ends = (
        np.rint(axis[vertex[::2]] * 1e5).astype(np.int64)
        for vertex in city.end_vertices
        for axis in (network.lon, network.lat)
    )
    return splitmix64(network.segment_id[::2], *ends, names.replace_strict(hashes).to_numpy())


def _memory(cities: Sequence[City], pieces: Sequence[Ints]) -> tuple[Array, Ints]:
    keys, classes = [], []
    for city, rows in zip(cities, pieces, strict=True):
        given = np.isin(stretches(city), stretches(city)[rows])
        keys.append(city.derived(_keys)[given])
        classes.append(tagged_classes(city)[given].astype(np.int8))
    distinct, first = np.unique(np.concatenate(keys), return_index=True)
    return distinct, np.concatenate(classes)[first]
