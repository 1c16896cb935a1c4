"""The options of `speeds`, from which its flags are made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from waylore._core.options import check_options, listed, option
from waylore.errors import InputError
from waylore.mobility.periods import GROUPINGS, USUAL_PERIODS, Grouping, Period


@dataclass(frozen=True)
class SpeedOptions:
    """Which traversals to count, how to group them, and what table to make."""

    by: str | Sequence[str] | None = option(
        None,
        "Group by hour, weekday, day-type or period, by several (day-type,hour), or not at all "
        "(all). [default: hour for the plain table; otherwise all]",
        metavar="GROUPS",
    )
    period: Mapping[str, str] | Sequence[str] | str = option(
        (),
        "A period to group by, such as 'rush=mon-fri 7-9'.",
        metavar="NAME=WHEN",
        repeatable=True,
    )
    when: str | None = option(
        None, "Only these dates, days or times, such as 'mon-fri 07:00-09:30'.", metavar="WHEN"
    )
    min_traversals: int | None = option(
        None, "Leave out rows that rest on fewer. [default: 3; 1 with under 100 trips]", minimum=1
    )
    wide: bool | None = option(
        None, "One row for each line, with columns for each group. [default: for GIS layers]"
    )
    before: str | None = option(
        None, "Compare this period, such as 2024-03-01..2024-03-14, with `after=`.", metavar="WHEN"
    )
    after: str | None = option(None, "The period to compare with `before=`.", metavar="WHEN")
    street: str | None = option(
        None, "Travel time and reliability along the street of this name.", metavar="NAME"
    )
    between: Sequence[str] = option(
        (),
        "Given twice: the cross streets at which `street=` ends.",
        metavar="NAME",
        repeatable=True,
    )
    osrm: bool = option(
        False,
        "One speed for each pair of nodes, predicted for roads that no trip drove. A .csv is "
        "OSRM's segment-speed file; other formats have names and lines, to put on a map.",
    )

    def __post_init__(self) -> None:
        if isinstance(self.period, Mapping):
            object.__setattr__(self, "period", [f"{k}={v}" for k, v in self.period.items()])
        check_options(self)
        if (self.before is None) != (self.after is None):
            raise InputError("A comparison needs both `before=` and `after=`.")
        if self.between and (self.street is None or len(self.between) != 2):
            raise InputError("`between=` takes two cross streets of `street=`.")
        # Reading `grouping` and `compared` checks them, before any long work.
        if (self.grouping.by, self.compared, self.street) != ([], None, None) and self.osrm:
            raise InputError(
                "OSRM takes one speed for each road, so `osrm=` goes without `by=`, `period=`, "
                "`street=` and `before=`. Choose its hours with `when=`."
            )

    def least(self, trips: int) -> int:
        """The fewest traversals that make a row, for an input of so many trips."""
        return self.min_traversals or (3 if trips >= 100 else 1)

    @cached_property
    def compared(self) -> tuple[Period, Period] | None:
        """The periods before and after."""
        if self.before is None:
            return None
        return self._parsed(self.before, "before"), self._parsed(self.after, "after")

    @cached_property
    def grouping(self) -> Grouping:
        words = ",".join(map(str, listed(self.by))).lower().replace("-", "_").split(",")
        by = [word.strip() for word in words if word.strip()]
        if unknown := set(by) - {*GROUPINGS, "all"}:
            raise InputError(f"`by=` takes {', '.join(GROUPINGS)} or all; not {min(unknown)!r}.")
        if self.period:
            by.append("period")
        if not by and not (self.osrm or self.before or self.street):
            by = ["hour"]
        when = None if self.when is None else self._parsed(self.when, "when")
        return Grouping(
            [name for name in dict.fromkeys(by) if name != "all"], self._periods(), when
        )

    def _parsed(self, text: str | None, keyword: str) -> Period:
        """The usual periods' names are not read beside the user's own, which may reuse them."""
        return Period.parse(text, keyword, {} if self.period else USUAL_PERIODS)

    def _periods(self) -> dict[str, Period]:
        periods = {}
        for text in self.period or map("=".join, USUAL_PERIODS.items()):
            name, _, when = (part.strip() for part in str(text).rpartition("="))
            if (name := name or when) in periods:
                raise InputError(f"`period=` names {name!r} twice; give it all its times at once.")
            periods[name] = Period.parse(when, "period")
        return periods
