"""The options that users give, and the hyperparameters of the two presets."""

from dataclasses import dataclass

from waylore._core.options import option
from waylore._io.files import PathLike
from waylore.engines.base import Config

PARTS = ("pretraining", "pois", "convolution", "projector", "pattern-words", "summary", "contrast")
"""The paper's five ablations, and then the two parts that `fast` adds to the paper."""


@dataclass(frozen=True)
class TrajCognConfig(Config):
    """Which model to train, and for how long."""

    steps: int | None = option(None, "Train for this many steps, ignoring the budget.", minimum=1)
    pretraining_steps: int | None = option(None, "Pretrain for exactly this many steps.", minimum=0)
    preset: str = option("fast", "A small model, or the published one.", choices=("fast", "paper"))
    without: tuple[str, ...] = option(
        (), "Leave out a part of the method.", metavar="PART", choices=PARTS, repeatable=True
    )
    road_model: PathLike | None = option(None, "Start from the embeddings of this road model.")
    backbone: PathLike | None = option(
        None, "A language model's hub name or folder; GPT-2 by default."
    )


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
