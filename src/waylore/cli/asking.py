"""The options of the trajmllm engine."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from typer import Option

ASKING = "trajmllm"
"""Repeated here, as importing the engines would slow down --help."""

Without = Annotated[
    list[str] | None,
    Option(metavar="PART", help="trajmllm: image, segmentation, order, poi or road; repeatable."),
]
ExportRequests = Annotated[
    Path | None,
    Option(metavar="F.jsonl", help="trajmllm: write OpenAI Batch requests, and ask nothing."),
]
ImportReplies = Annotated[
    list[Path] | None,
    Option(metavar="F.jsonl", help="trajmllm: take the replies from Batch output; repeatable."),
]
Labels = Annotated[
    Path | None, Option(help="For a task of your own: a table of trip_id and the true answer.")
]


@dataclass(frozen=True)
class Showing:
    """What a vision-language model is given."""

    theta: Annotated[
        float | None,
        Option(metavar="METRES", help="trajmllm: show what is so near a trip. [default: 100]"),
    ] = None
    max_pictures: Annotated[int | None, Option(help="trajmllm: for each trip. [default: 8]")] = None
    local_knowledge: Annotated[
        Path | None, Option(metavar="FILE", help="trajmllm: text about this place, for the prompt.")
    ] = None
    ground: Annotated[
        str | None,
        Option(metavar="classic|MODEL", help="trajmllm: add its expected time or suspect stretch."),
    ] = None
    cascade: Annotated[
        float | None,
        Option(
            metavar="SCORE",
            help="trajmllm, anomaly: ask only about trips that classic scores so high; 1 is odd.",
        ),
    ] = None


@dataclass(frozen=True)
class Refining:
    """How far to refine its prompt."""

    rounds: Annotated[
        int | None, Option(help="trajmllm: of refining the prompt. [default: 3; in evaluate, 0]")
    ] = None
    examples: Annotated[
        int | None, Option(help="trajmllm: labelled trips to refine it by. [default: 10]")
    ] = None


def chosen(*groups: Any) -> dict[str, Any]:
    """The options of these groups that are not at their defaults."""
    return {
        field.name: getattr(group, field.name)
        for group in groups
        for field in fields(group)
        if getattr(group, field.name) != field.default
    }
