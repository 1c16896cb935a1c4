"""The options that users give."""

from dataclasses import dataclass

from waylore._core.options import option
from waylore._io.files import PathLike
from waylore.engines.base import Config

PARTS = ("pretraining", "pois", "convolution", "projector", "pattern-words", "summary", "contrast")
"""The paper's five ablations, and then what `fast` adds to the paper."""


@dataclass(frozen=True)
class TrajCognConfig(Config):
    """Which model to train, and for how long."""

    steps: int | None = option(None, "Train for exactly so many steps instead.", minimum=1)
    pretraining_steps: int | None = option(None, "Pretrain for exactly so many steps.", minimum=0)
    preset: str = option("fast", "Compact, or as published.", choices=("fast", "paper"))
    without: tuple[str, ...] = option(
        (), "Leave out a part of the method.", metavar="PART", choices=PARTS, repeatable=True
    )
    road_model: PathLike | None = option(None, "Start from the embeddings of this road model.")
    backbone: PathLike | None = option(
        None, "A language model's hub name or folder; GPT-2 if none."
    )
