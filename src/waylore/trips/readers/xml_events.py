"""Streams an XML file of tracks through expat, within the limits on input."""

from abc import ABC, abstractmethod
from pathlib import Path
from xml.parsers import expat

from waylore._io import limits
from waylore.errors import InputError

_READ_BYTES = 1 << 20


class XmlHandler(ABC):
    """Expat's handlers. Namespace prefixes are ignored: apps often forget to declare them."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.open = [""]
        """The elements round the one that is being opened or closed."""
        self._text: list[str] = []
        self._characters = 0

    @abstractmethod
    def opened(self, tag: str, attributes: dict[str, str]) -> None: ...

    @abstractmethod
    def closed(self, tag: str, text: str) -> None: ...

    def parse(self, path: Path, kind: str) -> None:
        """Read a whole file. `kind` names its format in messages."""

        def check_doctype(*declaration: object) -> None:
            if declaration[-1]:
                raise InputError(
                    f"{self.file} declares XML entities or defaults, which {kind} does not use and "
                    "Waylore does not expand. Remove its <!DOCTYPE ...>."
                )

        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartDoctypeDeclHandler = check_doctype
        parser.StartElementHandler = self._start
        parser.EndElementHandler = self._end
        parser.CharacterDataHandler = self._add_text
        with path.open("rb") as raw:
            stream, fed = limits.unpacked(raw, path.suffix, self.file), 0
            try:
                # Expat rescans an unfinished tag at each read, so reads grow with the tag.
                while data := stream.read(max(_READ_BYTES, fed - parser.CurrentByteIndex)):
                    parser.Parse(data := data if fed else data.lstrip())
                    fed += len(data)
                    limits.LINE.check(fed - parser.CurrentByteIndex, self.file)
                parser.Parse(b"", True)
            except InputError:
                raise
            except (expat.ExpatError, ValueError, LookupError) as error:
                raise InputError(f"{self.file} is not valid {kind} in UTF-8: {error}.") from error

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        self.opened(tag, attributes)
        if len(self.open) > limits.NESTING.most:
            raise limits.NESTING.error(self.file)
        self.open.append(tag)
        self._text, self._characters = [], 0

    def _add_text(self, text: str) -> None:
        self._text.append(text)
        self._characters += len(text)
        if self._characters > limits.LINE.most:
            raise limits.LINE.error(self.file)

    def _end(self, _: str) -> None:
        self.closed(self.open.pop(), "".join(self._text).strip())
        self._text, self._characters = [], 0
