"""What a command does when a launcher has started it several times over."""

import logging
from collections.abc import Sequence

import typer

from waylore._core import processes

_SHARING = ("fit", "evaluate")
_log = logging.getLogger("waylore")


def meet_launcher(context: typer.Context) -> None:
    """Leave a command to the main process, unless it may train a network."""
    if processes.rank():
        _log.setLevel(logging.ERROR)
    if context.invoked_subcommand not in _SHARING:
        _leave_to_main(context)


def share_if_trained(context: typer.Context, engines: Sequence[str]) -> None:
    """Only trajcogn gains from more processes, and each would pay for trajmllm's replies."""
    if "trajmllm" in engines or not {"auto", "trajcogn"} & set(engines):
        _leave_to_main(context)


def _leave_to_main(context: typer.Context) -> None:
    if processes.rank():
        raise typer.Exit
    if processes.count() > 1:
        _log.info("Only fit and evaluate with trajcogn use several processes; this runs in one.")
        context.with_resource(processes.alone())
