"""The two presets, and the parts that can be left out of either."""

from dataclasses import dataclass, replace

from waylore.engines.trajcogn.config import TrajCognConfig
from waylore.language.pretrained import full_name


@dataclass(frozen=True)
class Config:
    """The shape of a model and the pace of its training. The defaults are the `fast` preset."""

    backbone: str = "openai-community/gpt2"
    layers: int = 1
    points: int = 6
    """The most tokens for a trajectory. Neighbouring fixes of a longer one are pooled."""
    whole_text: bool = False
    """A token for each word of the prompt, rather than one for each phrase."""
    segment_width: int | None = 32
    """None stands for the backbone's own width, in the next two as well."""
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
    """The step by which the rate has fallen to half, if it falls."""
    weight_decay: float = 0.1
    dropout: float = 0.0
    """In the head."""
    sampled_segments: bool = True
    """In training, tell a segment from a sample of the others rather than from all."""
    time_error_power: int = 1
    most_judged: int | None = None
    """Validation trips to score after training, if it answers only a few dozen a second."""
    without: tuple[str, ...] = ()

    def has(self, part: str) -> bool:
        return part not in self.without


PRESETS = {
    "fast": Config(),
    "paper": Config(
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


def configure(effort: TrajCognConfig) -> Config:
    """The model that a user asked for."""
    preset = PRESETS[effort.preset]
    return replace(
        preset,
        backbone=full_name(str(effort.backbone or preset.backbone)),
        without=tuple(sorted({*preset.without, *effort.without})),
    )
