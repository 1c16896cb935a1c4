"""How trips are shown to the model."""

from dataclasses import dataclass
from numbers import Integral, Real

from waylore.errors import InputError

ABLATIONS = ("image", "segmentation", "order", "poi", "road")
_USUAL_PICTURES = 8
_MOST_PICTURES = 48
_WIDEST_THETA_M = 1_000
_TOKENS_PER_STRETCH = 250


@dataclass(frozen=True)
class Settings:
    """The paper's theta and ablations, and the bound on a request."""

    theta_m: float = 100.0
    """A layer holds only what lies so near the trip."""
    max_pictures: int = _USUAL_PICTURES
    without: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.theta_m, Real) or not 0 < self.theta_m <= _WIDEST_THETA_M:
            raise InputError(
                f"--theta is in metres, above 0 and up to {_WIDEST_THETA_M}; not {self.theta_m!r}."
            )
        pictures = self.max_pictures
        if not isinstance(pictures, Integral) or not 0 <= pictures <= _MOST_PICTURES:
            raise InputError(f"--max-pictures is from 0 to {_MOST_PICTURES}, not {pictures!r}.")
        if unknown := [part for part in self.without if part not in ABLATIONS]:
            raise InputError(
                f"trajmllm has no part {unknown[0]!r}. --without takes {', '.join(ABLATIONS)}."
            )
        object.__setattr__(self, "theta_m", float(self.theta_m))  # numpy's numbers are not JSON
        object.__setattr__(self, "max_pictures", int(pictures))

    @property
    def pictures(self) -> int:
        return 0 if "image" in self.without else self.max_pictures

    @property
    def most_stretches(self) -> int:
        """Fewer pictures than usual leave the text as it is; more allow a finer cut."""
        return max(self.max_pictures, _USUAL_PICTURES) // 2

    @property
    def trip_tokens(self) -> int:
        """For the text about one trip, the prompt apart."""
        return _TOKENS_PER_STRETCH * self.most_stretches
