"""Text embeddings and chat models. The libraries behind them are imported when first used."""

from waylore.language.chat import Chat
from waylore.language.jsonl import export_requests, import_replies
from waylore.language.messages import Message, Picture, Reply, Request, quoted
from waylore.language.settings import DEFAULT_LLM, ChatError, ChatSettings

__all__ = [
    "DEFAULT_LLM",
    "Chat",
    "ChatError",
    "ChatSettings",
    "Message",
    "Picture",
    "Reply",
    "Request",
    "export_requests",
    "import_replies",
    "quoted",
]
