"""Requests and replies in OpenAI's JSONL formats: Batch files, and the fine-tuning corpus."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

from waylore._core.display import counted, log
from waylore._io import limits
from waylore._io.files import PathLike, as_path, whole_files
from waylore.errors import InputError, OutputError
from waylore.language.cost import Prices, estimate_tokens, find_prices, format_usd, list_prices
from waylore.language.messages import Completion, NoAnswerError, Reply, Request
from waylore.language.parsing import REASONING_TOKENS, error_message, parse_completion, parse_reply
from waylore.language.rejections import Rejection
from waylore.language.schemas import response_format
from waylore.language.settings import (
    DEFAULT_LLM,
    NO_PROMPT_CACHE,
    NOT_STORED,
    OPENAI_URL,
    ChatSettings,
)

MAX_REQUESTS = 50_000
MAX_BYTES = 200_000_000

_EXPORTED = re.compile(rb'\{"custom_id": ".*?-[0-9a-f]{16}", "method": "POST"')
_CORPUS_LINE = b'{"digest": "'


class _BatchResult(NamedTuple):
    """One line of an output or error file."""

    model: str
    outcome: Completion | str


_Results: TypeAlias = dict[str, list[_BatchResult]]
"""By custom_id."""


def export_requests(
    requests: Iterable[Request],
    path: PathLike,
    settings: ChatSettings | None = None,
    reply_files: Sequence[PathLike] = (),
) -> list[Path]:
    """Write F.jsonl, then F.2.jsonl and so on as the API's limits demand; return the files.

    Requests that have a valid reply in `reply_files`, the output of earlier batches, are left out.
    """
    settings, first = settings or ChatSettings(), as_path(path, "request file")
    first = first.resolve() if first.is_symlink() else first
    model, parts = settings.llm or DEFAULT_LLM, list[Path]()
    results = _results(reply_files)
    without = _refused_fields(model, results)
    requests = _unanswered(requests, results, settings) if reply_files else requests
    written, tokens, reply_tokens = set[str](), 0, 0
    with whole_files(first) as staged, ExitStack() as files:
        requests_left = bytes_left = 0
        for request in requests:
            if (name := _custom_id(request)) in written:
                continue
            line = _request_line(name, request, model, settings.max_tokens, without)
            if not requests_left or len(line) > bytes_left:
                parts.append(part := _part(first, len(parts) + 1))
                # Batch output and corpora are JSONL too, and were paid for.
                if part.is_file() and part.stat().st_size and not _is_export(part):
                    raise OutputError(f"The requests would replace {part}, which is another file.")
                file = files.enter_context(_part(staged, len(parts)).open("wb"))
                requests_left, bytes_left = MAX_REQUESTS, MAX_BYTES
            file.write(line)
            requests_left, bytes_left = requests_left - 1, bytes_left - len(line)
            written.add(name)
            tokens += estimate_tokens(request)
            reply_tokens += request.max_tokens // 2
        if not parts:
            raise InputError("There are no requests to export.")
        number = len(parts) + 1
        while _is_export(_part(first, number)):  # the rest of an earlier, longer export
            _part(staged, number).touch()
            number += 1
    prices = _batch_prices(settings, model)
    cost = f", {format_usd(prices.usd(tokens, reply_tokens))} as a batch" if prices else ""
    names, count = ", ".join(map(str, parts)), counted(len(written), "request")
    log.info(f"Wrote {count} for {model} (about {tokens:,} tokens{cost}) to {names}.")
    return parts


def import_replies(
    requests: Iterable[Request], paths: Sequence[PathLike], settings: ChatSettings | None = None
) -> list[Reply]:
    """A reply for each request, in order, from Batch output and error files. Nothing is sent."""
    settings, rows = settings or ChatSettings(), _results(paths)
    model = next((row.model for found in rows.values() for row in found if row.model), "")
    corpus = Corpus(settings.corpus, model) if settings.corpus else None
    replies, asked = [], set()
    for request in requests:
        asked.add(name := _custom_id(request))
        outcomes = [_reply(request, row, settings) for row in rows.get(name, ())]
        # A request sent again after a failure has two lines, and the valid one counts.
        missing = Reply(request.id, failure="no reply: none in the imported files")
        replies.append(min(outcomes, key=lambda reply: reply.failure is not None, default=missing))
        if corpus and outcomes:
            corpus.add(request, replies[-1])
    _check_belonging(asked, rows)
    for count, note in (
        (len(asked - rows.keys()), "requests have no reply"),
        (sum(len(found) > 1 for found in rows.values()), "ids recur; the first valid reply counts"),
    ):
        if count:
            log.warning("%s %s.", f"{count:,}", note)
    if others := len(rows.keys() - asked):  # such as those for another step of the same run
        log.info("%s replies belong to other requests, and were left out.", f"{others:,}")
    if failed := [reply for reply in replies if reply.failure is not None]:
        log.warning(
            "%s failed, such as for %s (%s). Exporting with the same `import_replies=` writes "
            "only the failures.",
            *(counted(len(failed), "request"), failed[0].id, failed[0].failure),
        )
    return replies


def _results(paths: Sequence[PathLike]) -> _Results:
    rows: _Results = {}
    for path in paths:
        for name, row in _read_results(as_path(path, "reply file")):
            rows.setdefault(name, []).append(row)
    return rows


def _check_belonging(asked: set[str], rows: _Results) -> None:
    if not asked & rows.keys():
        raise InputError(
            f"None of the {len(rows):,} replies belongs to these requests. Import with the same "
            "input, map and options as the export, and leave each custom_id as it is."
        )


def _unanswered(
    requests: Iterable[Request], rows: _Results, settings: ChatSettings
) -> Iterator[Request]:
    asked, any_left = set(), False
    for request in requests:
        asked.add(name := _custom_id(request))
        if all(_reply(request, row, settings).failure for row in rows.get(name, ())):
            any_left = True
            yield request
    _check_belonging(asked, rows)
    if not any_left:
        raise InputError("Every request has a valid reply in `import_replies=`; none is left.")


def _refused_fields(model: str, earlier: _Results) -> set[str]:
    """A batch cannot adapt to a 400, except by leaving out what an earlier one was refused for."""
    outcomes = (row.outcome for rows in earlier.values() for row in rows)
    errors = {Rejection(400, said) for said in outcomes if isinstance(said, str)}
    refused = {name for error in errors for name in error.named_fields}
    # The models that take the option are those that charge for writing to the cache.
    prices = list_prices(model, OPENAI_URL)
    return refused if prices and prices.cache_write else refused | NO_PROMPT_CACHE.keys()


def _custom_id(request: Request) -> str:
    """An id with a hash of the content, so that a reply to another map or prompt never matches."""
    digest = hashlib.sha256(f"{request.digest}{request.id}".encode()).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', request.id[:47])}-{digest[:16]}"


def _request_line(
    name: str, request: Request, model: str, max_tokens: int | None, without: set[str]
) -> bytes:
    cap = max_tokens or request.max_tokens + REASONING_TOKENS
    body = {"model": model, "messages": request.as_json(), "max_completion_tokens": cap}
    optional = {**response_format(request), **NOT_STORED, **NO_PROMPT_CACHE}
    body |= {field: value for field, value in optional.items() if field not in without}
    row = {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}
    line = json.dumps(row).encode() + b"\n"
    if len(line) > MAX_BYTES:
        raise InputError(f"The request for {request.id} alone is over a Batch file's size limit.")
    return line


def _part(first: Path, number: int) -> Path:
    return first if number == 1 else first.with_name(f"{first.stem}.{number}{first.suffix}")


def _is_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_EXPORTED.match(file.read(200)))


@cache
def _batch_prices(settings: ChatSettings, model: str) -> Prices | None:
    """The user's prices as given, or else half of OpenAI's list prices."""
    prices = find_prices(settings, model, OPENAI_URL)
    if prices is None or settings.input_price is not None:
        return prices
    return Prices(*(price / 2 for price in prices))


def _read_results(path: Path) -> Iterator[tuple[str, _BatchResult]]:
    if not path.is_file():
        raise InputError(f"There is no reply file {path}.")
    if _is_export(path):
        raise InputError(f"{path} holds requests; import the output file that the batch gave.")
    number = 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(limits.lines(file, path), 1):  # noqa: B007
                if line.strip():
                    row = json.loads(line)
                    yield str(row["custom_id"]), _parse_result(row)
    except InputError:
        raise
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8, as Batch output is. Download it again.") from None
    except RecursionError:
        raise limits.NESTING.error(f"Line {number} of {path}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(
            f"Line {number} of {path} is not Batch output, which is JSON with custom_id and "
            "response. If the download was cut short, fetch it again."
        ) from None


def _parse_result(row: dict[str, Any]) -> _BatchResult:
    response = row.get("response") or {}
    body = response.get("body") or {}
    if row.get("error") or response.get("status_code", 200) != 200:
        return _BatchResult("", f"rejected: {error_message(row.get('error') or body)[:400]}")
    try:
        completion = parse_completion(body)
    except NoAnswerError as error:
        return _BatchResult("", str(error))
    return _BatchResult(str(body.get("model") or ""), completion)


def _reply(request: Request, row: _BatchResult, settings: ChatSettings) -> Reply:
    if isinstance(row.outcome, str):
        return Reply(request.id, failure=row.outcome)
    reply, prices = parse_reply(request, row.outcome), _batch_prices(settings, row.model)
    return replace(reply, cost_usd=prices.cost_of(request, row.outcome)) if prices else reply


class Corpus:
    """A file of requests and replies in the format for fine-tuning chat models.

    Each exchange is appended once, so resumed runs and several models can share a file.
    """

    def __init__(self, path: Path, model: str) -> None:
        self._path, self._model = Path(path).expanduser(), model
        self._lock = threading.Lock()
        self._keys: set[tuple[str, str, str, bool]] = set()
        with self._open_locked() as file:
            file.seek(0)
            for line in file:
                if not line.endswith(b"\n") and line.startswith(_CORPUS_LINE[: len(line)]):
                    file.truncate(file.tell() - len(line))  # a killed run left part of a line
                    break
                try:
                    self._keys.add(_corpus_key(json.loads(line)))
                except (ValueError, LookupError, TypeError, RecursionError):
                    raise OutputError(f"{path} is not a Waylore corpus. Name a new file.") from None

    def add(self, request: Request, reply: Reply) -> None:
        row = {
            "digest": request.digest,
            "id": request.id,
            "model": self._model,
            "failure": reply.failure,
            "repaired": reply.repaired,
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens,
            "latency_s": reply.latency_s,
            "cost_usd": reply.cost_usd,
            "messages": [*request.as_json(), {"role": "assistant", "content": reply.text}],
        }
        with self._lock:
            if (key := _corpus_key(row)) not in self._keys:
                self._keys.add(key)
                with self._open_locked() as file:
                    _append(file.fileno(), json.dumps(row).encode() + b"\n")

    @contextmanager
    def _open_locked(self) -> Iterator[BinaryIO]:
        from filelock import lock_descriptor

        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+b") as file:
                with suppress(OSError):  # some network file systems have no locks
                    lock_descriptor(file.fileno())
                yield file
        except OSError as error:
            raise OutputError(f"Cannot write {self._path}: {error.strerror}.") from error


def _corpus_key(row: dict[str, Any]) -> tuple[str, str, str, bool]:
    """A success and a failure of the same request are different exchanges."""
    return row["digest"], row["id"], row["model"], row["failure"] is None


def _append(handle: int, line: bytes) -> None:
    """Add a whole line or, on a full disk, nothing."""
    size = os.fstat(handle).st_size
    try:
        while line:
            line = line[os.write(handle, line) :]
    except BaseException:
        os.ftruncate(handle, size)
        raise
