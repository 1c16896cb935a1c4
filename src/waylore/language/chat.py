"""The one way to ask a chat model, whether it is in this process or behind a server."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from functools import cached_property
from typing import TYPE_CHECKING

from waylore._core.display import log, progress
from waylore.language.corpus import Corpus
from waylore.language.messages import Reply, Request
from waylore.language.settings import ChatSettings

if TYPE_CHECKING:
    from waylore.language.local import LocalModel
    from waylore.language.remote import RemoteModel


class Chat:
    """A model, its cache and its budget. Use one for a whole command: --max-cost is for each."""

    def __init__(self, settings: ChatSettings, local_default: str | None = None) -> None:
        """`local_default` runs in process if the settings name neither a model nor a server."""
        self.settings = settings
        self.name = settings.model_name(local_default)
        self._corpus = Corpus(settings.corpus, self.name) if settings.corpus else None

    def ask(self, requests: Iterable[Request], total: int | None = None) -> Iterator[Reply]:
        """A reply for each request, in order. Requests are drawn only as there is room for them.

        A stream without a length needs its `total`, for the estimate and the progress bar.
        A failed request gives a reply with a `failure`; what would fail them all is a ChatError.
        """
        if total is None:
            if not isinstance(requests, Sized):
                raise TypeError("A stream of requests needs its total.")
            total = len(requests)
        failures = Counter[str]()
        with progress(f"Asking {self.name}", total) as advance:
            for reply in self._model.replies(requests, total, self._keep):
                if reply.failure:
                    kind = reply.failure.partition(":")[0]
                    if kind not in failures:
                        log.warning("No answer for %s (%s).", reply.id, reply.failure)
                    failures[kind] += 1
                advance(1)
                yield reply
        if failures.total() > 1:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in failures.most_common())
            log.warning("%s of %s requests failed: %s.", failures.total(), total, kinds)

    def _keep(self, request: Request, reply: Reply) -> None:
        if self._corpus:
            self._corpus.add(request, reply)

    @cached_property
    def _model(self) -> "LocalModel | RemoteModel":
        if self.settings.base_url is not None:
            from waylore.language.remote import RemoteModel

            return RemoteModel(self.settings, self.name, self.settings.base_url)
        from waylore.language.local import LocalModel

        return LocalModel(self.name, self.settings.max_tokens)
