"""The two encoders with their vocabularies: pretraining, its cache, and transfer."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from waylore._core import processes
from waylore._core.arrays import Array, Ints
from waylore._core.display import log
from waylore._core.geometry import LocalProjection, distance_m
from waylore.engines.common.checkpoints import checkpoint_path, checkpoints_held, write_checkpoint
from waylore.engines.common.state import KnownSegments, flatten, unflatten
from waylore.engines.common.trip_statistics import SegmentTimes
from waylore.engines.trajcogn.compact.delays import Delays
from waylore.engines.trajcogn.compact.fixes import FixNetwork, FixSequences, FixTokens
from waylore.engines.trajcogn.compact.inputs import Vocabulary
from waylore.engines.trajcogn.compact.network import LOCAL_WEIGHTS, Sizes
from waylore.engines.trajcogn.compact.route_space import NO_HOURS, RouteSpace, Traffic
from waylore.engines.trajcogn.compact.routes import RouteNetwork, RouteSequences, route_keys
from waylore.engines.trajcogn.config import CompactParams
from waylore.engines.trajcogn.distributed import broadcast
from waylore.engines.trajcogn.hardware import device, precision
from waylore.engines.trajcogn.training import StoppingRule, Trainer, TrainingObjective, load_cached
from waylore.tasks import Dataset
from waylore.tasks.travel_time import TASK as TRAVEL_TIME
from waylore.tasks.travel_time.questions import driven_questions

N = TypeVar("N", FixNetwork, RouteNetwork)
M = TypeVar("M", bound=nn.Module)
Loss: TypeAlias = tuple[int, Callable[[Ints], Tensor]]
"""A number of examples, and the loss of some of them."""

_MOST_FIXES, _MOST_ROWS = 6_000_000, 20_000_000
"""Of the latest trips. They take about 2 GB and 0.5 GB."""
_VALIDATION_SEQUENCES = 2_000
_SAME_CITY_M = 20_000.0
_TABLE = "encoder.table"
_SMALLEST_BATCH, _FEWEST_BATCHES = 32, 64
_FEWEST_STEPS = 300
"""Before the limit on epochs ends a run."""
_TUNING_RATE = 0.4
"""The share of the learning rate for weights that have been trained before."""


class Run(NamedTuple):
    """How to train one network."""

    label: str
    params: CompactParams
    rule: StoppingRule
    seed: int
    identity: tuple[object, ...]
    """With `inputs`, all that the examples depend on, so that only the same run resumes."""
    inputs: Sequence[Array]
    is_tuning: bool = False

    def train(
        self,
        network: nn.Module,
        train: Loss,
        validation: Loss,
    ) -> int:
        """Returns the steps taken."""
        batch = int(np.clip(train[0] // _FEWEST_BATCHES, _SMALLEST_BATCH, self.params.batch))
        rate = (
            self.params.rate
            * (batch / self.params.batch) ** 0.5
            * (_TUNING_RATE if self.is_tuning else 1)
        )
        params, weights = replace(self.params, batch=batch, rate=rate), list(network.parameters())

        def in_mode(is_training: bool, loss: Callable[[Ints], Tensor]) -> Callable[[Ints], Tensor]:
            return lambda rows: (network.train(is_training), loss(rows))[1]

        objective = TrainingObjective(
            weights, train[0], in_mode(True, train[1]), validation[0], in_mode(False, validation[1])
        )
        settings = (self.label, self.identity, params, self.rule.steps, self.seed)
        inputs = [*self.inputs, *(weight.detach().cpu().numpy() for weight in weights)]
        trainer = Trainer(objective, params, self.seed)
        epochs = max(params.epochs, _FEWEST_STEPS * batch / max(train[0], batch))
        trainer.run(
            self.label,
            self.rule._replace(epochs=epochs),
            checkpoint_path("training", settings, inputs),
        )
        network.eval()
        return trainer.step


def seeded(make: Callable[[], M], seed: int) -> M:
    """A new network on the device, with torch's own random state left as it was."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return make().to(device()).eval()


def fingerprint(data: Dataset) -> list[Array]:
    """Arrays that differ between any two datasets that give other examples."""
    trips, city = data.trips, data.map
    drivers = trips.table.select("driver").write_csv() if "driver" in trips.table.columns else ""
    text = repr((drivers, trips.timezone, city and (city.fingerprint, city.profile)))
    return [trips.offsets, trips.lon, trips.lat, trips.time, np.frombuffer(text.encode(), np.uint8)]


def latest(data: Dataset, sizes: Ints, most: int) -> Dataset:
    """The last trips to depart whose sizes add up to about `most`, without those of size 0."""
    order = np.argsort(-np.nan_to_num(data.trips.departure), kind="stable")
    order = order[: np.searchsorted(np.cumsum(sizes[order]), most) + 1]
    return data.take(np.sort(order[sizes[order] > 0]))


def _is_same_city(first: LocalProjection, second: LocalProjection) -> bool:
    return bool(distance_m(*np.array([*first, *second])) < _SAME_CITY_M)


def weights_of(network: nn.Module) -> dict[str, Tensor]:
    """A copy of its state, on the CPU."""
    return {name: value.to("cpu", copy=True) for name, value in network.state_dict().items()}


@dataclass(eq=False)
class Pretrained(ABC, Generic[N]):
    """An encoder, with the heads that pretrain it and its vocabulary."""

    name: ClassVar[str]
    architecture: ClassVar[type[Any]]

    params: CompactParams
    vocabulary: Vocabulary
    network: N
    mapped: bool
    """Whether it was trained with a map. If not, it ignores one."""
    arrays: dict[str, Array]
    steps: int = 0

    @classmethod
    @abstractmethod
    def usable(cls, data: Dataset) -> Dataset:
        """The trips that it can learn from."""

    @classmethod
    @abstractmethod
    def _prepare(
        cls, data: Dataset, frame: LocalProjection | None, kept: Ints, initial: Self | None
    ) -> tuple[Vocabulary, dict[str, Array], Any]:
        """A vocabulary that includes `kept`, the arrays, and the pretraining examples."""

    @classmethod
    def pretrain(cls, data: Dataset, is_local: bool, run: Run, initial: Self | None) -> Self:
        """A cached result is used if it had half the budget."""
        data, rule = cls.usable(data), run.rule
        inputs = fingerprint(data) + (
            [] if initial is None else [np.frombuffer(initial.to_bytes(), np.uint8)]
        )
        # Each of the last four changes the rounding.
        identity: tuple[object, ...] = (
            cls.name,
            is_local,
            device().type,
            precision(),
            torch.get_num_threads(),
            processes.count(),
        )
        path = checkpoint_path("pretraining", (*identity, run.params, rule.steps, run.seed), inputs)
        state, [budget_s] = load_cached(path), broadcast(rule.budget_s)
        if state and (rule.steps or 2 * state["budget_s"].item() >= budget_s):
            log.info("Starting from an earlier pretraining on the same trips.")
            return cls.from_state(state)
        model, examples = cls._untrained(data, is_local, run, initial)
        if rule.steps == 0 or len(examples) < 2:
            return model
        order = np.random.default_rng(run.seed).permutation(len(examples))
        held, train = np.split(order, [min(_VALIDATION_SEQUENCES, len(order) // 10 + 1)])
        run = run._replace(identity=identity, inputs=inputs, is_tuning=initial is not None)
        with checkpoints_held():
            model.steps = run.train(
                model.network,
                (len(train), lambda rows: model.network.loss(examples, train[rows])),
                (len(held), lambda rows: model.network.loss(examples, held[rows])),
            )
            if not processes.rank():
                # A run that stopped before its time would have gained nothing from more.
                is_done = time.monotonic() - rule.start < 0.9 * budget_s
                budget = torch.tensor(np.inf if is_done else budget_s)
                write_checkpoint(path, save(model.state() | {"budget_s": budget}))
        return model

    @classmethod
    def _untrained(
        cls, data: Dataset, is_local: bool, run: Run, initial: Self | None
    ) -> tuple[Self, Any]:
        """With the weights of `initial`, but for those of places if it is of another city."""
        frame: LocalProjection | None = (
            LocalProjection.around(data.trips.lon, data.trips.lat) if is_local else None
        )
        kept: Ints = np.empty(0, np.int64)
        theirs: Vocabulary | None = None if initial is None else initial.vocabulary
        if frame and theirs and theirs.frame and _is_same_city(frame, theirs.frame):
            frame, kept = theirs.frame, theirs.keys
        vocabulary, arrays, examples = cls._prepare(data, frame, kept, initial)
        params, batch = (
            run.params if initial is None else initial.params,
            examples.batch(np.arange(1)),
        )
        sizes = Sizes(len(vocabulary), batch.features.shape[1], batch.context.shape[1])
        network = seeded(lambda: cls.architecture(params, sizes), run.seed)
        if initial is not None:
            given, own = weights_of(initial.network), weights_of(network)
            if len(kept):
                own[_TABLE][torch.from_numpy(vocabulary.rows(kept)).long()] = given[_TABLE][1:]
            local = (_TABLE,) if len(kept) else (_TABLE, *LOCAL_WEIGHTS)
            network.load_state_dict(given | {name: own[name] for name in local})
        network.measure(examples)
        return cls(params, vocabulary, network, data.map is not None, arrays), examples

    def state(self) -> dict[str, Tensor]:
        encoder = self.network.encoder
        facts = {
            "params": asdict(self.params),
            "sizes": encoder.sizes,
            "frame": self.vocabulary.frame,
            "mapped": self.mapped,
            "steps": self.steps,
        }
        arrays = self.arrays | {"keys": self.vocabulary.keys}
        arrays["facts"] = np.frombuffer(json.dumps(facts).encode(), np.uint8)
        own = {f"array.{name}": torch.from_numpy(array.copy()) for name, array in arrays.items()}
        return weights_of(self.network) | own

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> Self:
        arrays = {
            name[6:]: value.numpy() for name, value in state.items() if name.startswith("array.")
        }
        facts = json.loads(arrays.pop("facts").tobytes())
        params, frame = (
            CompactParams(**facts["params"]),
            facts["frame"] and LocalProjection(*facts["frame"]),
        )
        network = seeded(lambda: cls.architecture(params, Sizes(*facts["sizes"])), 0)
        network.load_state_dict({name: state[name] for name in network.state_dict()})
        vocabulary = Vocabulary(frame, arrays.pop("keys"))
        return cls(params, vocabulary, network, facts["mapped"], arrays, facts["steps"])

    def to_bytes(self) -> bytes:
        return save(self.state())

    def save(self, folder: Path) -> None:
        (folder / f"{self.name}.safetensors").write_bytes(self.to_bytes())

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """None if the model in this folder has no such encoder."""
        path = folder / f"{cls.name}.safetensors"
        return cls.from_state(load(path.read_bytes())) if path.exists() else None


class FixModel(Pretrained[FixNetwork]):
    """The encoder of fixes."""

    name, architecture = "fixes", FixNetwork

    @classmethod
    def usable(cls, data: Dataset) -> Dataset:
        return latest(data.with_trips(data.trips), data.trips.fix_counts, _MOST_FIXES)

    @classmethod
    def _prepare(
        cls, data: Dataset, frame: LocalProjection | None, kept: Ints, initial: Self | None
    ) -> tuple[Vocabulary, dict[str, Array], FixSequences]:
        tokens = FixTokens.of(data, frame)
        vocabulary = Vocabulary.of(frame, [tokens.keys, tokens.context_keys], kept)
        return vocabulary, {}, FixSequences.whole(tokens.numbered(vocabulary))

    def tokens(self, data: Dataset) -> FixTokens:
        data = data if self.mapped else Dataset(data.trips)
        return FixTokens.of(data, self.vocabulary.frame).numbered(self.vocabulary)


class RouteModel(Pretrained[RouteNetwork]):
    """The encoder of routes."""

    name, architecture = "routes", RouteNetwork
    _space: RouteSpace | None = None

    @classmethod
    def usable(cls, data: Dataset) -> Dataset:
        return latest(data, data.matched.routes.counts * data.matched.whole, _MOST_ROWS)

    @classmethod
    def _prepare(
        cls, data: Dataset, frame: LocalProjection | None, kept: Ints, initial: Self | None
    ) -> tuple[Vocabulary, dict[str, Array], RouteSequences]:
        assert frame is not None
        vocabulary = Vocabulary.of(frame, route_keys(driven_questions(data.matched), frame), kept)
        traffic = Traffic.of(
            data.matched, frame, initial.space.traffic.hours if initial else NO_HOURS
        )
        return (
            vocabulary,
            _traffic_arrays(traffic),
            driven(data, RouteSpace(vocabulary, traffic), True),
        )

    @property
    def space(self) -> RouteSpace:
        if self._space is None:
            arrays, known = self.arrays, KnownSegments(self.arrays["known"])
            pairs = zip(arrays["by_segment"], arrays["by_class"], strict=True)
            times = [SegmentTimes(known, *pair) for pair in pairs]
            last, fold_h = arrays["latest"].item(), arrays["fold_h"].item()
            delays = unflatten(arrays, "delays", Delays)
            traffic = Traffic(
                times, arrays["traversals"], last, fold_h, delays, arrays["prior_hours"]
            )
            self._space = RouteSpace(self.vocabulary, traffic)
        return self._space

    def recount(self, data: Dataset) -> None:
        """Move on to these trips' last day. If they drove more, take their usual times too."""
        assert self.vocabulary.frame is not None
        last = np.maximum(self.arrays["latest"], np.nan_to_num(data.trips.departure).max())
        if len(data.matched.routes.segment) > self.arrays["traversals"][0].sum():
            traffic = Traffic.of(data.matched, self.vocabulary.frame, self.arrays["prior_hours"])
            self.arrays = _traffic_arrays(traffic)
        self.arrays["latest"], self._space = last, None


def _traffic_arrays(traffic: Traffic) -> dict[str, Array]:
    return {
        "known": traffic.times[0].known.ids,
        "by_segment": np.array([times.by_segment for times in traffic.times], np.float32),
        "by_class": np.array([times.by_class for times in traffic.times], np.float32),
        "traversals": traffic.traversals,
        "latest": np.array([traffic.latest]),
        "prior_hours": traffic.prior_hours,
        "fold_h": np.array([traffic.fold_h]),
        **flatten({"delays": traffic.delays}),
    }


def driven(data: Dataset, space: RouteSpace, is_training: bool) -> RouteSequences:
    """Matched routes, with the times of those that count as journeys."""
    matched = data.matched
    timed = ~np.any(list(TRAVEL_TIME.exclusions(data).values()), axis=0)
    row_s = np.where(np.repeat(timed, matched.routes.counts), matched.exit - matched.enter, np.nan)
    examples = RouteSequences.of(driven_questions(matched), matched.routes, space, is_training)
    return replace(
        examples,
        seconds=np.where(timed, matched.duration_s, np.nan),
        row_s=row_s.astype(np.float32),
    )
