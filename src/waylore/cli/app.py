"""The commands put together. Each imports the library when it runs, so that help is instant."""

import io
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from waylore._core import processes
from waylore._core.flag_names import with_flags
from waylore._core.threads import tune_garbage_collector
from waylore.cli.dispatch import isochrones, matrix
from waylore.cli.flags import check_repeats, expanded
from waylore.cli.mobility import flows, stays, summary
from waylore.cli.models import (
    detour_rates,
    embed,
    evaluate,
    explain,
    fit,
    leave_to_main_process,
    predict,
)
from waylore.cli.roads import app as roads
from waylore.cli.serve import serve
from waylore.cli.tracks import analyze, demo, download, inspect, match, speeds
from waylore.errors import WayloreError

_app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo,
    analyze,
    inspect,
    match,
    speeds,
    stays,
    summary,
    flows,
    fit,
    predict,
    embed,
    evaluate,
    explain,
    detour_rates,
    matrix,
    isochrones,
    serve,
):
    _app.command()(command)
_app.add_typer(roads, name="roads")
_app.add_typer(download, name="download")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"waylore {version('waylore')}")
        raise typer.Exit


@_app.callback()
def _root(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Answers about trips and roads from raw GPS tracks and an OpenStreetMap extract."""
    if processes.rank():
        logging.getLogger("waylore").setLevel(logging.ERROR)
    if context.invoked_subcommand not in (fit.__name__, evaluate.__name__):
        leave_to_main_process(context)


def build_app(words: list[str] | None = None) -> typer.Typer:
    """The command, ready to run with these arguments; or with any, which is slower to build."""
    return expanded(_app, words)


def _limit_threads(words: list[str]) -> None:
    """Apply --jobs before the flags are parsed: libraries size their pools when imported."""
    if found := re.search(r"(?:^|\0)--jobs[\0=]([1-9]\d*)(?:\0|$)", "\0".join(words)):
        os.environ["POLARS_MAX_THREADS"] = os.environ["OMP_NUM_THREADS"] = found[1]


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Have a scheduler's SIGTERM or a closed terminal unwind the run, as Ctrl-C does."""
    stops = [
        number
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP")
        and signal.getsignal(number) == signal.SIG_DFL  # nohup ignores SIGHUP on purpose
        and threading.current_thread() is threading.main_thread()
    ]
    for number in stops:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in stops:
            signal.signal(number, signal.SIG_DFL)


class _NoteFilter(logging.Filter):
    """Words a note in flags, and drops one that was already given, as for each task."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._said
        self._said.add(record.getMessage())
        record.msg, record.args = with_flags(record.getMessage()), ()
        return is_new


def run(arguments: list[str] | None = None) -> None:
    """Run a command, with notes on standard error. A user's mistake is one message and exit 2."""
    if arguments is None:
        tune_garbage_collector()
    words = sys.argv[1:] if arguments is None else arguments
    _limit_threads(words)
    log, handler = logging.getLogger("waylore"), logging.StreamHandler()
    handler.addFilter(_NoteFilter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may be in a script that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        check_repeats(words)
        with _exit_on_signals():
            build_app(words)(words, prog_name="waylore")
    except (WayloreError, OSError) as error:
        print(f"Error: {with_flags(str(error))}", file=sys.stderr)
        sys.exit(2)
    finally:
        log.removeHandler(handler)
