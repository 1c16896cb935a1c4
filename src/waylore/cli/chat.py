"""The options of every command that can call a chat model."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from waylore.errors import InputError

if TYPE_CHECKING:
    from waylore.language import ChatSettings


@dataclass(frozen=True)
class Chatting:
    """Which chat model to ask, where, and within what limits."""

    llm: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="The model at --base-url; without that, a Hugging Face OWNER/NAME or folder to "
            "run on this machine. Repeatable in evaluate.",
        ),
    ] = None
    base_url: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="An OpenAI-compatible server, such as https://api.openai.com/v1. The key is read "
            "from OPENAI_API_KEY for OpenAI, and from WAYLORE_API_KEY for any other.",
        ),
    ] = None
    max_cost: Annotated[
        float | None, Option(metavar="USD", help="Stop before the command costs more.")
    ] = None
    input_price: Annotated[
        float | None, Option(metavar="USD", help="For a million tokens. [default: list price]")
    ] = None
    output_price: Annotated[
        float | None, Option(metavar="USD", help="For a million tokens. [default: list price]")
    ] = None
    concurrency: Annotated[int, Option(min=1, max=256, help="Requests under way at once.")] = 8
    timeout_s: Annotated[float, Option(help="How long to wait for one reply.")] = 300.0
    max_tokens: Annotated[
        int | None, Option(min=1, help="A cap on each reply, unseen reasoning included.")
    ] = None
    corpus: Annotated[
        Path | None, Option(help="A JSONL file to add the requests and their replies to.")
    ] = None

    def settings(self) -> "ChatSettings":
        """For a command that asks one model."""
        from waylore.language import ChatSettings

        options = dict(vars(self))
        name, *others = options.pop("llm") or [None]
        if others:
            raise InputError("This command takes one --llm.")
        return ChatSettings(name, max_cost_usd=options.pop("max_cost"), **options)
