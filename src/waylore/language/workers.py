"""A lazy, ordered map over threads that Ctrl-C does not have to wait for."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


def in_order(
    work: Callable[[Job], Result], jobs: Iterable[Job], width: int, stop: threading.Event
) -> Iterator[Result]:
    """Do up to `width` jobs at a time. Only results wait for a slow job, never further jobs.

    The first error sets `stop`, and is raised once the jobs under way have ended: they are paid
    for. The threads are daemons, because Python would join an executor's before it exits.
    """
    ended: queue.SimpleQueue[tuple[int, Result | Exception]] = queue.SimpleQueue()
    results: dict[int, Result] = {}
    errors: list[Exception] = []

    def run(number: int, job: Job) -> None:
        try:
            ended.put((number, work(job)))
        except Exception as error:
            errors.append(error)
            stop.set()
            ended.put((number, error))

    def drawn() -> Iterator[tuple[int, Job]]:
        try:
            yield from enumerate(jobs)
        except Exception as error:
            errors.append(error)
            stop.set()

    waiting, running, given = drawn(), 0, 0
    try:
        while True:
            if running < width and not errors and (job := next(waiting, None)):
                threading.Thread(target=run, args=job, daemon=True).start()
                running += 1
                continue
            if not running:
                break
            number, result = ended.get()
            running -= 1
            if not isinstance(result, Exception):
                results[number] = result
            while given in results and not errors:
                yield results.pop(given)
                given += 1
    finally:
        stop.set()
    if errors:
        raise errors[0]
