"""The settings of a chat model: its name, its server, its limits and its API key."""

import ipaddress
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from waylore.errors import InputError, WayloreError
from waylore.language.pretrained import full_name

OPENAI_URL = "https://api.openai.com/v1"
DEFAULT_LLM = "gpt-6.1-terra"
"""The default model at OpenAI and in exported requests."""
DEFAULT_MAX_COST_USD = 5.0

NOT_STORED = {"store": False}
"""Without this field, an OpenAI project may log its requests."""
NO_PROMPT_CACHE = {"prompt_cache_options": {"mode": "explicit"}}
"""Without this field, OpenAI's newer models charge extra to cache prompts that never recur."""


class ChatError(WayloreError):
    """An error that a retry cannot fix, such as a bad API key or a spent budget."""


@dataclass(frozen=True)
class ChatSettings:
    """Without `base_url` the model runs in this process, and nothing is sent anywhere."""

    llm: str | None = None
    base_url: str | None = None
    max_cost_usd: float | None = None
    """Without it, a paid model may cost `default_max_cost_usd`."""
    input_price: float | None = None
    """US dollars per million tokens, like `output_price`."""
    output_price: float | None = None
    concurrency: int = 8
    timeout_s: float = 300.0
    max_tokens: int | None = None
    """A cap on each reply, reasoning tokens included, in place of the request's own."""
    corpus: Path | None = None
    """A JSONL file to which requests and their replies are added."""
    default_max_cost_usd: float = DEFAULT_MAX_COST_USD

    def __post_init__(self) -> None:
        if self.base_url is not None:
            object.__setattr__(self, "base_url", _checked_url(self.base_url))
        if (self.input_price is None) != (self.output_price is None):
            raise InputError("Give both `input_price=` and `output_price=`, or neither.")
        for amount in (self.max_cost_usd, self.input_price, self.output_price):
            if amount is not None and not 0 <= amount < math.inf:
                raise InputError(
                    f"`max_cost=` and prices must be at least 0 dollars, not {amount}."
                )
        for count in (self.concurrency, self.timeout_s, self.max_tokens):
            if count is not None and not 0 < count < math.inf:
                raise InputError("`concurrency=`, `timeout_s=` and `max_tokens=` must be above 0.")

    def model_name(self, local_default: str | None = None) -> str:
        """The name to ask for or to load. A server is never guessed from a name."""
        if self.base_url is not None:
            if not self.llm and not is_openai(self.base_url):
                raise InputError(f"Name the model to ask for at {self.base_url} with `llm=`.")
            return self.llm or DEFAULT_LLM
        name = full_name(given) if (given := self.llm or local_default) else ""
        if "/" in name or Path(name).is_absolute():
            return name
        problem = f"Say where {name} runs" if name else "Choose a language model"
        raise InputError(
            f'{problem}: `base_url="{OPENAI_URL}"` sends the requests to OpenAI, `llm=NAME` with '
            '`base_url="http://localhost:11434/v1"` to a server such as Ollama, and '
            "`llm=OWNER/NAME` (or a folder) alone runs a Hugging Face model on this machine."
        )


def _checked_url(url: str) -> str:
    """The URL in normal form. No message repeats it, because it may hold a secret."""
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError(f"`base_url=` must be an http:// or https:// address like {OPENAI_URL}.")
    azure = re.fullmatch(r"api-version=(\d{4}-\d\d-\d\d(-preview)?|preview|v1)", parts.query)
    if "@" in parts.netloc or (parts.query and not azure) or parts.fragment:
        raise InputError(
            "`base_url=` must hold no password, and no ?query but Azure's api-version, since they "
            "would end up in logs: put the key in the environment variable WAYLORE_API_KEY."
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc.lower()}{path}" + (f"?{parts.query}" if azure else "")


def is_openai(url: str) -> bool:
    """Whether this is OpenAI's own API, in any region."""
    parts = urlsplit(url)
    return parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com")


def is_loopback(url: str) -> bool:
    """Whether the server is on this machine."""
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their address


def is_self_hosted(url: str) -> bool:
    """Whether the server seems to be the user's own: on this machine, or reached without TLS."""
    return is_loopback(url) or url.startswith("http:")


def key_variable(url: str) -> str:
    """The environment variable with this server's key. OpenAI's key goes to no other server."""
    paired = os.environ.get("OPENAI_BASE_URL", "").rstrip("/") == url
    if is_openai(url) or (paired and not os.environ.get("WAYLORE_API_KEY")):
        return "OPENAI_API_KEY"
    return "WAYLORE_API_KEY"
