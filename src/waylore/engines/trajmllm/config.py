"""The engine's options, and the settings among them that a saved model keeps."""

from dataclasses import asdict, dataclass, replace
from numbers import Integral, Real
from typing import Any

from waylore._core.options import ALL_CALLS, option
from waylore._io.files import PathLike
from waylore.engines.chat import ChatConfig, ChatEstimator
from waylore.errors import InputError

PRESETS = ("fast", "paper")
ABLATIONS = ("image", "segmentation", "order", "poi", "road", "hint", "history")
_PAPER_ONLY = {"segmentation", "order"}
_DEFAULT_PICTURES = 8
_MOST_PICTURES = 48
_WIDEST_THETA_M = 1_000
_TOKENS_PER_STRETCH = 250


@dataclass(frozen=True)
class ViewSettings:
    """The paper's theta and ablations, and a request's size. The fields are stored keys."""

    theta_m: float = 100.0
    """A layer shows only what lies within this distance of the trip."""
    max_pictures: int = _DEFAULT_PICTURES
    without: tuple[str, ...] = ()
    preset: str = "paper"
    """Models of release 0.1.0 do not store it."""

    def __post_init__(self) -> None:
        if not isinstance(self.theta_m, Real) or not 0 < self.theta_m <= _WIDEST_THETA_M:
            raise InputError(
                f"`theta=` is in metres, above 0 and up to {_WIDEST_THETA_M}; not {self.theta_m!r}."
            )
        pictures = self.max_pictures
        if not isinstance(pictures, Integral) or not 0 <= pictures <= _MOST_PICTURES:
            raise InputError(f"`max_pictures=` is from 0 to {_MOST_PICTURES}, not {pictures!r}.")
        if unknown := [part for part in self.without if part not in ABLATIONS]:
            raise InputError(
                f"trajmllm has no part {unknown[0]!r}. `without=` takes {', '.join(ABLATIONS)}."
            )
        if self.preset not in PRESETS:
            raise InputError(f"`preset=` takes {', '.join(PRESETS)}; not {self.preset!r}.")
        if self.preset != "paper" and (parts := sorted(_PAPER_ONLY & set(self.without))):
            raise InputError(f'Only `preset="paper"` has the part {parts[0]!r} to leave out.')
        object.__setattr__(self, "theta_m", float(self.theta_m))  # numpy's numbers are not JSON
        object.__setattr__(self, "max_pictures", int(pictures))

    def stored(self) -> dict[str, Any]:
        """For the paper's preset, the keys of 0.1.0, whose models record a hash of them."""
        return {key: one for key, one in asdict(self).items() if (key, one) != ("preset", "paper")}

    @property
    def pictures(self) -> int:
        return 0 if "image" in self.without else self.max_pictures

    @property
    def most_stretches(self) -> int:
        """More pictures than the default allow more stretches; fewer leave the text unchanged."""
        return max(self.max_pictures, _DEFAULT_PICTURES) // 2

    @property
    def trip_tokens(self) -> int:
        """The token budget for the text about one trip, without the system prompt."""
        return _TOKENS_PER_STRETCH * self.most_stretches


@dataclass(frozen=True)
class TrajMLLMConfig(ChatConfig):
    """An option that is not given leaves a saved model's setting as it is."""

    preset: str | None = option(
        None,
        "Up to 2,000 tokens a request (fast, the default), or all the published views.",
        choices=PRESETS,
        calls=ALL_CALLS,
    )
    theta: float | None = option(
        None,
        "Show what lies within this distance of a trip; 100 by default.",
        metavar="METRES",
        calls=ALL_CALLS,
    )
    max_pictures: int | None = option(
        None, "The most pictures for each trip; 8 by default.", calls=ALL_CALLS
    )
    without: tuple[str, ...] = option(
        (),
        "Leave out a part of the method, as an ablation.",
        metavar="PART",
        choices=ABLATIONS,
        repeatable=True,
        calls=ALL_CALLS,
    )
    local_knowledge: PathLike | None = option(
        None, "Text about this place, for the prompt.", metavar="FILE", calls=ALL_CALLS
    )
    examples: int = option(
        10,
        "Labelled trips to refine the prompt on.",
        minimum=ChatEstimator.fewest_trips,
        calls=("fit", "evaluate"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.applied_to(ViewSettings())

    @property
    def new_preset(self) -> str:
        """That of a model which is not loaded. The paper's own ablations imply its preset."""
        return self.preset or ("paper" if _PAPER_ONLY & set(self.without) else "fast")

    def applied_to(self, settings: ViewSettings) -> ViewSettings:
        given: dict[str, Any] = {
            "preset": self.preset,
            "theta_m": self.theta,
            "max_pictures": self.max_pictures,
            "without": tuple(sorted(set(self.without))) or None,
        }
        return replace(settings, **{name: one for name, one in given.items() if one is not None})


def pop_names(stored: dict[str, Any], key: str) -> tuple[str, ...]:
    """Take a list of strings out of a saved model's settings, which a user may have edited."""
    names = stored.pop(key, [])
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{key} must be a list of names.")
    return tuple(names)
