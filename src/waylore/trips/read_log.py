"""The log of what reading dropped and inferred."""

from collections import Counter

from waylore._core.display import log
from waylore.trips.model import Reading


class ReadLog:
    """Collects the counts and notes that become `Trips.reading`."""

    def __init__(self) -> None:
        self.rows_read = 0
        self._dropped: Counter[str] = Counter()
        self._notes: dict[str, dict[str, None]] = {}
        self._tallies: Counter[tuple[str, str]] = Counter()

    def drop(self, reason: str, rows: int) -> None:
        self._dropped[reason] += int(rows)

    def reject(self, reason: str, rows: int) -> None:
        """Count rows that never become fixes as both read and dropped."""
        self.rows_read += int(rows)
        self.drop(reason, rows)

    def note(self, subject: str, text: str) -> None:
        self._notes.setdefault(subject, {})[text] = None

    def warn(self, subject: str, text: str) -> None:
        """Add a note, and log it as a warning the first time."""
        if text not in self._notes.get(subject, {}):
            log.warning("%s: %s", subject.capitalize(), text)
        self.note(subject, text)

    def tally(self, subject: str, what: str, count: int) -> None:
        """Add to a note that ends in a count."""
        self._tallies[subject, what] += int(count)

    def reading(self) -> Reading:
        notes = {subject: list(texts) for subject, texts in self._notes.items()}
        for (subject, what), count in (+self._tallies).items():
            notes.setdefault(subject, []).append(f"{what}: {count:,}")
        inferred = {
            subject: "; ".join(texts if len(texts) <= 6 else [*texts[:6], "and more"])
            for subject, texts in notes.items()
        }
        return Reading(self.rows_read, dict(sorted((+self._dropped).items())), inferred)
