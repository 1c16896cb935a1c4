"""The server's log, which holds no URL, no token and no coordinate."""

import logging
import re
import traceback

from waylore._core.flag_names import with_flags
from waylore.errors import WayloreError

server_log = logging.getLogger("waylore.serve")

_DECIMAL = re.compile(r"(?<![\w.])-?\d+[.,]\d{2,}")


class LogFormatter(logging.Formatter):
    """Shows where an exception arose but not its message, which may quote a request."""

    def format(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%Y-%m-%dT%H:%M:%S%z")
        line = f"{time} [{record.process}] {record.getMessage().strip()}"
        if not record.exc_info or record.exc_info[1] is None:
            return line
        kind, error, trace = record.exc_info
        frames = "".join(traceback.format_tb(trace))
        return f"{line}\n{frames}{kind.__module__}.{type(error).__qualname__}"


def configure_logs() -> None:
    """Log the server's events to standard error, and drop the library's notes on requests."""
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("waylore").setLevel(logging.CRITICAL + 1)
    server_log.setLevel(logging.INFO)


def reason_for(error: BaseException) -> str:
    """Why a file was refused, without the positions that a reader's message may quote."""
    if not isinstance(error, WayloreError | OSError):
        return type(error).__name__
    return _DECIMAL.sub("#", " ".join(with_flags(str(error)).split()))
