"""The estimator: it sends the builder's requests to a chat model and reads the replies."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import polars as pl

from waylore._core.display import log, progress
from waylore._io.files import PathLike, as_path
from waylore.engines.base import Explanation
from waylore.engines.chat import AddHints, ChatBackend, ChatEstimator, Item, Refinement, items_named
from waylore.engines.trajmllm.builder import PromptBuilder
from waylore.engines.trajmllm.calibration import FEWEST_ANSWERS, Calibration
from waylore.engines.trajmllm.config import TrajMLLMConfig, ViewSettings
from waylore.engines.trajmllm.fast.anomaly import ReviewTemplate
from waylore.engines.trajmllm.history import History
from waylore.engines.trajmllm.presets import template_for
from waylore.engines.trajmllm.prompt import read_part
from waylore.engines.trajmllm.refinement import PromptExamples, refine
from waylore.errors import InputError, ModelError, OutputError
from waylore.language import ChatSettings, Request, export_requests
from waylore.tasks import Dataset, Task, TrainingData

_ROUNDS = 3
_CALIBRATION_TRIPS = 100
_CALIBRATION = "calibration.json"
_FOLLOW_UP = (
    "{}\n\nReply in the same JSON form: respond to this under reasoning, and give your answer as "
    "it now stands."
)


@dataclass(frozen=True, eq=False)
class TrajMLLM(ChatEstimator):
    """One class serves every task, through the task's template."""

    task: ClassVar[Task[Any, Any]]
    builder: PromptBuilder
    backend: ChatBackend
    refinement: Refinement | None = None
    calibration: Calibration | None = None
    calibrated_for: str | None = None
    """The name of the chat model that the calibration was fitted to, if it is known."""
    unasked: Sequence[PromptExamples] = ()
    """What `fit` would have asked, had it not been for an export."""
    is_new: bool = False
    """Whether it is unfitted and has no options yet, so that they may choose its preset."""

    @classmethod
    def for_task(cls, task: Task[Any, Any]) -> type[Self]:
        return cast(type[Self], type(cls.__name__, (cls,), {"task": task}))

    @classmethod
    def uses_hints(cls) -> bool:
        return template_for(cls.task, "fast").uses_hints

    @classmethod
    def unfitted(cls) -> Self:
        """With the shipped prompt and the default settings."""
        template = template_for(cls.task, "fast")
        builder = PromptBuilder(cls.task, template, template.prompt, ViewSettings(preset="fast"))
        return cls(builder, ChatBackend(ChatSettings()), is_new=True)

    def configured(self, config: TrajMLLMConfig) -> Self:
        settings = self.builder.settings
        if self.is_new:
            settings = replace(settings, preset=config.new_preset)
        builder = self.builder.with_settings(config.applied_to(settings))
        if config.local_knowledge is not None:
            local = read_part(as_path(config.local_knowledge, "local knowledge"))
            builder = replace(builder, prompt=replace(builder.prompt, local=local))
        for name, given, fitted_to in (
            ("llm", config.backend.settings.llm, self.calibrated_for),
            ("preset", config.preset, settings.preset),
        ):
            if self.calibration is not None and given and fitted_to and given != fitted_to:
                raise InputError(
                    f"This model's answers are calibrated for {fitted_to}, not {given}. Fit it "
                    f"again with that `{name}=`, or delete its {_CALIBRATION}."
                )
        return replace(self, builder=builder, backend=config.backend, is_new=False)

    @classmethod
    def fit(
        cls,
        training: TrainingData[Any, Any],
        config: TrajMLLMConfig,
        /,
        add_hints: AddHints | None = None,
    ) -> Self:
        model, seed = cls.unfitted().configured(config), training.seed
        builder = replace(model.builder, template=model.builder.template.fitted(training.train))
        is_grounded, is_fast = add_hints is not None, builder.settings.preset != "paper"
        count = config.calibrate
        if count is None:
            blends = is_grounded and is_fast and len(training.validation) and config.cascade is None
            count = _CALIBRATION_TRIPS if blends else 0
        if count and builder.template.calibration is None:
            raise InputError(f"`calibrate=` does not apply to {cls.task.name}.")
        examples, held_out, rest = _share_out(training, config, count, is_grounded)
        if is_grounded and is_fast and len(rest) and "history" not in builder.settings.without:
            builder = replace(builder, history=History.of(rest, seed))
        if count and len(held_out) < FEWEST_ANSWERS:
            few = f"Calibration needs {FEWEST_ANSWERS} validation trips, and has {len(held_out)}"
            if config.calibrate:
                raise InputError(f"{few}. Give more trips or a higher `calibrate=`.")
            log.warning("%s, so the answers are neither calibrated nor blended.", few)
            count = 0

        def labelled(data: Dataset) -> PromptExamples:
            protocol = cls.task.protocol(data, seed)
            items: Sequence[Item] = items_named(data.trips.ids.gather(protocol.rows))
            items = items if add_hints is None else add_hints(protocol.questions, items)
            return PromptExamples(protocol, items)

        model, sets = replace(model, builder=builder), [*map(labelled, examples)]
        if config.exports:
            return replace(model, unasked=[*sets, *([labelled(held_out)] if count else [])])
        # A cascade asks about an unknown share of the test trips.
        later = len(held_out) * bool(count) + config.test_trips * (config.cascade is None)
        if examples:
            rounds = config.rounds
            rounds = (0 if config.import_replies else _ROUNDS) if rounds is None else rounds
            size = sum(map(len, examples))
            log.info("Refining the prompt on %d trips, in up to %d rounds.", size, rounds)
            per_trip = sum(len(one.items) for one in sets) / size
            config.backend.expect(round(per_trip * (size * (rounds + 1) + later)) + rounds)
            best, history = refine(builder, sets, config.backend, rounds)
            refinement = Refinement(examples[0], examples[1], best.scores[1], history)
            model = replace(model, builder=best.builder, refinement=refinement)
        if not count:
            return model
        asked = labelled(held_out)
        config.backend.expect(round(len(asked.items) / len(held_out) * later))
        return model._with_calibration(held_out, asked)

    def _with_calibration(self, data: Dataset, held_out: PromptExamples) -> Self:
        kind, (protocol, items) = self.builder.template.calibration, held_out
        assert kind is not None
        log.info("Calibrating on %d validation trips.", len(data))
        answers = self.builder.answer(protocol.questions, items, self.backend)
        if (valid := answers["failure"].null_count()) < FEWEST_ANSWERS:
            raise ModelError(
                f"Calibration needs {FEWEST_ANSWERS} answers, and the language model gave {valid} "
                f"({answers['failure'].drop_nulls()[0]}). Try another `llm=`, or `calibrate=0`."
            )
        calibration = kind.fit(protocol, answers, ground := _ground(kind, items))
        if ground is not None and (weight := getattr(calibration, "weight", None)) is not None:
            log.info("The blend is %.0f%% the chat model, and the rest its ground.", 100 * weight)
        model = replace(self, calibration=calibration, calibrated_for=self.backend.settings.llm)
        calibrated = model._calibrated(answers, protocol.questions, items)
        scores = self.task.metrics(self.task.errors(protocol, calibrated))
        before = self.refinement or Refinement(data.take(np.arange(0)), data, scores, [])
        return replace(model, refinement=before._replace(validation=data, scores=scores))

    def _calibrated(
        self, answers: pl.DataFrame, questions: Any, items: Sequence[Item]
    ) -> pl.DataFrame:
        if self.calibration is None or not len(answers):
            return answers
        new = self.calibration.apply(answers, _ground(type(self.calibration), items))
        holds = pl.Series([self.calibration.holds_for(questions, one.position) for one in items])
        changed = pl.when(holds & answers["failure"].is_null())
        return answers.with_columns(changed.then(one).otherwise(answers[one.name]) for one in new)

    def answer(self, questions: Any, items: Sequence[Item]) -> pl.DataFrame:
        answers = self.builder.answer(questions, items, self.backend)
        return self._calibrated(answers, questions, items)

    def review(self, questions: Dataset, items: Sequence[Item]) -> pl.DataFrame:
        template = ReviewTemplate()
        prompt = replace(template.prompt, local=self.builder.prompt.local)
        builder = replace(self.builder, template=template, prompt=prompt)
        return builder.answer(questions, items, self.backend)

    def export(self, questions: Any, items: Sequence[Item], output: PathLike) -> list[Path]:
        if as_path(output, "request file").suffix.lower() != ".jsonl":
            raise OutputError(f"Requests are written as JSON Lines; end {output} in .jsonl.")
        asked = [(one.protocol.questions, item) for one in self.unasked for item in one.items]
        asked += [(questions, item) for item in items]

        def requests() -> Iterator[Request]:
            with progress("Drawing", len(asked)) as advance:
                for each in asked:
                    yield self.builder.request(*each)[0]
                    advance(1)

        return export_requests(requests(), output, self.backend.settings, self.backend.reply_files)

    def converse(
        self, questions: Any, items: Sequence[Item], follow_ups: Sequence[str]
    ) -> tuple[pl.DataFrame, Explanation]:
        if not items:
            if follow_ups:
                log.warning("The model was not asked about this trip, so takes no follow-up.")
            return self.builder.frame([]), Explanation()
        request, parse = self.builder.request(questions, items[0])
        parts = request.messages[-1].parts
        shown = [part if isinstance(part, str) else part.data for part in parts]
        [reply] = self.backend.ask([request], 1)
        answer, turns = self._calibrated(self.builder.frame([(parse, reply)]), questions, items), []
        for text in follow_ups:
            if reply.failure:
                log.warning("There is no answer to follow up with %r.", text)
                continue
            request = request.followed_by(reply.text, _FOLLOW_UP.format(text))
            [reply] = self.backend.ask([request], 1)
            # Left as given: the ground has not heard the news, and would dilute it.
            turns.append((text, self.builder.frame([(parse, reply)])))
        return answer, Explanation(prompt=self.builder.system, shown=shown, follow_ups=turns)

    def save(self, folder: Path) -> None:
        """The server is left out: a model's folder must not decide where trips are sent."""
        self.builder.save(folder)
        if self.calibration is not None:
            stored = {"llm": self.calibrated_for, **asdict(self.calibration)}
            (folder / _CALIBRATION).write_text(json.dumps(stored, indent=1), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        model = cls(PromptBuilder.load(cls.task, folder), ChatBackend(ChatSettings()))
        kind, path = model.builder.template.calibration, folder / _CALIBRATION
        if kind is None or not path.exists():
            return model
        try:
            stored = dict(json.loads(read_part(path)))
            llm = stored.pop("llm")
            calibration = kind(**{name: float(value) for name, value in stored.items()})
        except (InputError, ValueError, TypeError, KeyError) as error:
            raise ModelError(f"{path} cannot be used: {error}") from error
        return replace(model, calibration=calibration, calibrated_for=llm)

    def settings(self) -> dict[str, Any]:
        return {"llm": self.backend.settings.llm}

    def prompt_digest(self) -> str:
        editable = [self.builder.prompt, self.builder.stored_settings()]
        return hashlib.sha256(repr(editable).encode()).hexdigest()


def _share_out(
    training: TrainingData[Any, Any], config: TrajMLLMConfig, count: int, is_grounded: bool
) -> tuple[list[Dataset], Dataset, Dataset]:
    """Two sets of examples or none, up to `count` trips to calibrate on, and the history.

    No trip is in two of them.
    """
    train, held = training.train, training.validation
    pool = held if len(held) else train
    source = pool if is_grounded else train
    rows = np.random.default_rng(training.seed).permutation(len(source))
    rows = rows[: config.examples if config.refines else 0]
    first = len(rows) if source is pool else 0
    chosen = np.random.default_rng(training.seed).permutation(len(pool))[first : first + count]
    used = np.append(rows, chosen) if pool is train else rows[:0]
    examples = [source.take(half) for half in np.array_split(rows, 2)] if len(rows) else []
    rest = np.setdiff1d(np.arange(len(train) * is_grounded), used)
    return examples, pool.take(chosen), train.take(rest)


def _ground(kind: type[Calibration], items: Sequence[Item]) -> pl.DataFrame | None:
    """The hints as a frame, if there are any."""
    hints = [item.hint for item in items if item.hint is not None]
    if not hints:
        return None
    schema: dict[str, Any] = {name: _dtype(name) for name in kind.ground_columns}
    return pl.DataFrame({name: [hint.get(name) for hint in hints] for name in schema}, schema)


def _dtype(column: str) -> type[pl.DataType]:
    return pl.Int64 if column.startswith("segment_id") else pl.Float64
