"""The options that users give, and the hyperparameters of the presets."""

from dataclasses import dataclass

from waylore._core.options import option
from waylore._io.files import PathLike
from waylore.engines.base import Config
from waylore.errors import InputError

PARTS = ("pretraining", "pois", "convolution", "projector", "pattern-words", "summary", "contrast")
"""The paper's five ablations, and then the two parts that `fast` adds to the paper."""
COMPACT = "compact"


@dataclass(frozen=True)
class TrajCognConfig(Config):
    """Which model to train, and for how long."""

    steps: int | None = option(None, "Train for this many steps, ignoring the budget.", minimum=1)
    pretraining_steps: int | None = option(None, "Pretrain for exactly this many steps.", minimum=0)
    preset: str | None = option(
        None,
        "compact (the default), one layer of a language model, or the published model.",
        choices=(COMPACT, "fast", "paper"),
    )
    init: PathLike | None = option(
        None, "Start from this trajcogn model, of any city.", metavar="MODEL"
    )
    without: tuple[str, ...] = option(
        (), "Leave out a part of the method.", metavar="PART", choices=PARTS, repeatable=True
    )
    road_model: PathLike | None = option(None, "Start from the embeddings of this road model.")
    backbone: PathLike | None = option(
        None, "A language model's hub name or folder; GPT-2 by default."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preset == COMPACT and (name := self._prompt_option):
            raise InputError(f'`{name}=` is for `preset="fast"` or `preset="paper"`.')
        if self.init is not None and self.chosen_preset != COMPACT:
            raise InputError(f'`init=` is for `preset="{COMPACT}"` only.')

    @property
    def _prompt_option(self) -> str | None:
        """An option that was given, and that only a preset with a language model has."""
        parts = set(self.without) - {"pretraining"}
        given = {"backbone": self.backbone, "road_model": self.road_model, "without": parts}
        return next((name for name, value in given.items() if value), None)

    @property
    def starting_model(self) -> PathLike | None:
        return self.init

    @property
    def chosen_preset(self) -> str:
        return self.preset or ("fast" if self._prompt_option else COMPACT)


@dataclass(frozen=True)
class Hyperparameters:
    """The defaults are the `fast` preset. The field names are keys in saved models."""

    backbone: str = "openai-community/gpt2"
    layers: int = 1
    points: int = 6
    """The most tokens for a trajectory. Consecutive fixes of a longer one are pooled."""
    whole_text: bool = False
    """A token for each word piece of the prompt, rather than one for each phrase."""
    segment_width: int | None = 32
    """None means the backbone's hidden size, in the next two fields as well."""
    projector_width: int | None = 128
    head_width: int | None = 256
    kernel: int = 5
    virtual_anchors: int = 15
    anchor_heads: int = 8
    lora_rank: int = 8
    lora_alpha: int = 16
    batch: int = 128
    rate: float = 1.5e-3
    rate_halved_at: int | None = 1_000
    """The step by which the learning rate has halved; None keeps it constant."""
    weight_decay: float = 0.1
    dropout: float = 0.0
    """In a classifier's head."""
    sampled_segments: bool = True
    """Train with a sampled softmax over segments, rather than the full one."""
    time_error_power: int = 1
    most_judged: int | None = None
    """The most validation trips to score after training, for a model that is slow to predict."""
    without: tuple[str, ...] = ()

    def has(self, part: str) -> bool:
        return part not in self.without


@dataclass(frozen=True)
class CompactParams:
    """The `compact` preset. The field names are keys in saved models."""

    width: int = 128
    table_width: int = 16
    table_gain: float = 1.0
    """Embeddings are multiplied by this, which sets how fast they learn."""
    batch: int = 192
    rate: float = 6e-3
    rate_halved_at: int | None = 2_000
    weight_decay: float = 0.1
    epochs: int = 40
    dropout: float = 0.3
    """Of a token's embeddings, each as a whole."""


COMPACT_PARAMS = {
    "fixes": CompactParams(table_gain=0.5, batch=256),
    "routes": CompactParams(width=64, table_gain=0.25, batch=128),
    "classes": CompactParams(batch=128, rate=3e-3, weight_decay=1.0),
    "pairs": CompactParams(width=32, batch=64, epochs=8),
    "gaps": CompactParams(batch=256, rate=1e-2, epochs=6),
    "head": CompactParams(epochs=8),
}
"""For the two encoders, the classifiers, the networks that compare trips and pace gaps, and other
heads."""

PRESETS = {
    "fast": Hyperparameters(),
    "paper": Hyperparameters(
        layers=12,
        points=120,
        whole_text=True,
        segment_width=None,
        projector_width=None,
        head_width=None,
        batch=16,
        rate=1e-4,
        rate_halved_at=None,
        weight_decay=0.0,
        sampled_segments=False,
        time_error_power=2,
        most_judged=1_000,
        without=("contrast", "summary"),
    ),
}
