"""The `waylore` command. This file imports next to nothing, so that Ctrl-C is handled at once."""

import signal
import sys
import threading
from typing import Any

_INTERRUPTED = 128 + signal.SIGINT
_RETRY_S = 0.05


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Ctrl-C ends it with code 130 and no traceback, also while modules load."""
    interrupts: list[int] = []
    try:
        if arguments is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            _record_interrupts(interrupts)
        from waylore.cli.app import run

        run(arguments)
    except BaseException as error:
        # An interrupted import may fail as an ImportError, a RuntimeError or a panic in Rust.
        if interrupts or isinstance(error, KeyboardInterrupt):
            sys.exit(_INTERRUPTED)
        raise
    finally:
        if arguments is None:  # nothing is left to unwind, and exit handlers would print it
            signal.signal(signal.SIGINT, signal.SIG_DFL)


def _record_interrupts(interrupts: list[int]) -> None:
    def interrupt(number: int, _: object) -> None:
        interrupts.append(number)
        raise KeyboardInterrupt

    def raise_again(lost: Any) -> None:
        """In a finaliser or a callback from C, Python would print the interrupt and carry on."""
        if interrupts:
            retry = threading.Timer(_RETRY_S, signal.raise_signal, [signal.SIGINT])
            retry.daemon = True
            retry.start()
        else:
            sys.__unraisablehook__(lost)

    signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = raise_again
