"""Requests out to OpenAI Batch files, and replies back in from their output and error files."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from waylore._core.display import log
from waylore._io import limits
from waylore._io.files import PathLike, as_path, whole_files
from waylore.errors import InputError, OutputError
from waylore.language.corpus import Corpus
from waylore.language.cost import Prices, dollars, likely_tokens, prices_of
from waylore.language.messages import Completion, NoAnswerError, Reply, Request
from waylore.language.settings import DEFAULT_LLM, OPENAI_URL, ChatSettings
from waylore.language.validation import checked
from waylore.language.wire import THINKING_TOKENS, complaint_of, completion_of

MAX_REQUESTS = 50_000
MAX_BYTES = 200_000_000

_EXPORTED = re.compile(rb'\{"custom_id": ".*?-[0-9a-f]{16}", "method": "POST"')


class _Row(NamedTuple):
    """One line of an output or error file."""

    model: str
    outcome: Completion | str


def export_requests(
    requests: Iterable[Request], path: PathLike, settings: ChatSettings | None = None
) -> list[Path]:
    """Write F.jsonl, then F.2.jsonl and so on as the API's limits demand; return the files."""
    settings, first = settings or ChatSettings(), as_path(path, "request file")
    first = first.resolve() if first.is_symlink() else first
    model, parts = settings.llm or DEFAULT_LLM, list[Path]()
    written, tokens, reply_tokens = set[str](), 0, 0
    with whole_files(first) as staged, ExitStack() as files:
        room_requests = room_bytes = 0
        for request in requests:
            if (name := _custom_id(request)) in written:
                continue
            line = _line(name, request, model, settings.max_tokens)
            if not room_requests or len(line) > room_bytes:
                parts.append(_part(first, len(parts) + 1))
                _check_free(parts[-1])
                file = files.enter_context(_part(staged, len(parts)).open("wb"))
                room_requests, room_bytes = MAX_REQUESTS, MAX_BYTES
            file.write(line)
            room_requests, room_bytes = room_requests - 1, room_bytes - len(line)
            written.add(name)
            tokens += likely_tokens(request)
            reply_tokens += request.max_tokens // 2
        if not parts:
            raise InputError("There are no requests to export.")
        number = len(parts) + 1
        while _is_export(_part(first, number)):  # the rest of an earlier, longer export
            _part(staged, number).touch()
            number += 1
    prices = _batch_prices(settings, model)
    cost = f", {dollars(prices.usd(tokens, reply_tokens))} as a batch" if prices else ""
    names = ", ".join(map(str, parts))
    log.info(
        f"Wrote {len(written):,} requests for {model} (about {tokens:,} tokens{cost}) to {names}."
    )
    return parts


def import_replies(
    requests: Iterable[Request], paths: Sequence[PathLike], settings: ChatSettings | None = None
) -> list[Reply]:
    """A reply for each request, in order, from Batch output and error files. Nothing is sent."""
    settings, rows = settings or ChatSettings(), dict[str, list[_Row]]()
    for path in paths:
        for name, row in _rows(as_path(path, "reply file")):
            rows.setdefault(name, []).append(row)
    model = next((row.model for found in rows.values() for row in found if row.model), "")
    corpus = Corpus(settings.corpus, model) if settings.corpus else None
    replies, asked = [], set()
    for request in requests:
        asked.add(name := _custom_id(request))
        outcomes = [_reply(request, row, settings) for row in rows.get(name, ())]
        # A request sent again after a failure has two lines, and the answer counts.
        missing = Reply(request.id, failure="no reply: none in the imported files")
        replies.append(min(outcomes, key=lambda reply: reply.failure is not None, default=missing))
        if corpus and outcomes:
            corpus.add(request, replies[-1])
    if not asked & rows.keys():
        raise InputError(
            f"None of the {len(rows):,} replies belongs to these requests. Import with the same "
            "input, map and options as the export, and leave each custom_id as it is."
        )
    for count, note in (
        (len(asked - rows.keys()), "requests have no reply"),
        (len(rows.keys() - asked), "replies belong to other requests, and were left out"),
        (sum(len(found) > 1 for found in rows.values()), "ids recur; the first valid reply counts"),
    ):
        if count:
            log.warning("%s %s.", f"{count:,}", note)
    return replies


def _custom_id(request: Request) -> str:
    """Holds a hash of the content, so that a reply to another map or prompt is never taken."""
    digest = hashlib.sha256(f"{request.digest}{request.id}".encode()).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', request.id[:47])}-{digest[:16]}"


def _line(name: str, request: Request, model: str, max_tokens: int | None) -> bytes:
    # A batch cannot adapt to a 400, so it has only fields that all of OpenAI's models take.
    cap = max_tokens or request.max_tokens + THINKING_TOKENS
    body = {"model": model, "messages": request.as_json(), "max_completion_tokens": cap}
    row = {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}
    line = json.dumps(row).encode() + b"\n"
    if len(line) > MAX_BYTES:
        raise InputError(f"The request for {request.id} alone is over a Batch file's size limit.")
    return line


def _part(first: Path, number: int) -> Path:
    return first if number == 1 else first.with_name(f"{first.stem}.{number}{first.suffix}")


def _check_free(path: Path) -> None:
    """Batch output and corpora are JSONL as well, and were paid for."""
    if path.is_file() and path.stat().st_size and not _is_export(path):
        raise OutputError(f"The requests would replace {path}, which is another file.")


def _is_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_EXPORTED.match(file.read(200)))


@cache
def _batch_prices(settings: ChatSettings, model: str) -> Prices | None:
    """The user's prices as they are, or half of OpenAI's usual ones."""
    prices = prices_of(settings, model, OPENAI_URL)
    if prices is None or settings.input_price is not None:
        return prices
    return Prices(*(price / 2 for price in prices))


def _rows(path: Path) -> Iterator[tuple[str, _Row]]:
    if not path.is_file():
        raise InputError(f"There is no reply file {path}.")
    if _is_export(path):
        raise InputError(f"{path} holds requests; import the output file that the batch gave.")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(limits.lines(file, path), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                yield str(row["custom_id"]), _row(row)
            except RecursionError:
                raise limits.NESTING.error(f"Line {number} of {path}") from None
            except (ValueError, LookupError, TypeError, AttributeError):
                raise InputError(
                    f"Line {number} of {path} is not Batch output, which is UTF-8 JSON with "
                    "custom_id and response. If the download was cut short, fetch it again."
                ) from None


def _row(row: dict[str, Any]) -> _Row:
    response = row.get("response") or {}
    body = response.get("body") or {}
    if row.get("error") or response.get("status_code", 200) != 200:
        return _Row("", f"rejected: {complaint_of(row.get('error') or body)[:400]}")
    try:
        completion = completion_of(body)
    except NoAnswerError as error:
        return _Row("", str(error))
    return _Row(str(body.get("model") or ""), completion)


def _reply(request: Request, row: _Row, settings: ChatSettings) -> Reply:
    if isinstance(row.outcome, str):
        return Reply(request.id, failure=row.outcome)
    reply, prices = checked(request, row.outcome), _batch_prices(settings, row.model)
    cost_usd = prices.charge(request, row.outcome) if prices else None
    return replace(reply, cost_usd=cost_usd)
