"""The `waylore` command. The library is imported inside each command, so that help is instant."""

import io
import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from waylore._core.threads import tune_garbage_collector
from waylore.cli import answers, download, models, roads, tracks, whole_job
from waylore.cli.launching import meet_launcher
from waylore.cli.messages import with_flags
from waylore.errors import WayloreError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    whole_job.demo,
    whole_job.analyze,
    tracks.inspect,
    tracks.match,
    tracks.speeds,
    models.fit,
    answers.predict,
    answers.embed,
    models.evaluate,
    answers.explain,
):
    app.command()(command)
app.add_typer(roads.app, name="roads")
app.add_typer(download.app, name="download")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"waylore {version('waylore')}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Answers about trips and roads from raw GPS tracks and an OpenStreetMap extract."""
    meet_launcher(context)


@contextmanager
def _tidy_stops() -> Iterator[None]:
    """Have a scheduler's SIGTERM or a closed terminal unwind the run, as Ctrl-C does."""
    stops = [
        number
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP")
        and signal.getsignal(number) == signal.SIG_DFL  # nohup has its own wish
        and threading.current_thread() is threading.main_thread()
    ]
    for number in stops:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in stops:
            signal.signal(number, signal.SIG_DFL)


class _Once(logging.Filter):
    """Drops a note that was already given, as for each task of an analysis."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._said
        self._said.add(record.getMessage())
        record.msg, record.args = with_flags(record.getMessage()), ()
        return is_new


def main(arguments: list[str] | None = None) -> None:
    """Run a command, with notes on standard error. A user's mistake is one message and exit 2."""
    if arguments is None:
        tune_garbage_collector()
    log, handler = logging.getLogger("waylore"), logging.StreamHandler()
    handler.addFilter(_Once())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may be in a script that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _tidy_stops():
            app(arguments, prog_name="waylore")
    except (WayloreError, OSError) as error:
        print(f"Error: {with_flags(str(error))}", file=sys.stderr)
        sys.exit(2)
    finally:
        log.removeHandler(handler)
