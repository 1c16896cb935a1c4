"""Training in several processes as if in one.

Each runs the network on its share of a batch. A loss first gathers what it compares or averages
with `whole`, so it is the whole batch's loss, and the processes' gradients add up to its gradient.
That holds for a loss over examples, over points, or among rivals.
"""

import atexit
import hashlib
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from waylore._core import processes
from waylore._core.arrays import Ints
from waylore._core.display import log
from waylore.engines.trajcogn.hardware import device
from waylore.errors import InputError, WayloreError

_LOOPBACK = "127.0.0.1"
_LONGEST_WAIT = timedelta(minutes=30)
"""For a process that is alive but silent. One that has ended is noticed at once."""
_SPLIT: ContextVar[bool] = ContextVar("split", default=False)


def is_main() -> bool:
    """Whether this process decides, and writes to the cache."""
    return processes.rank() == 0


def join() -> None:
    """Meet the launcher's other processes, unless the caller's own script has."""
    rank, count = processes.rank(), processes.count()
    if count == 1 or distributed.is_initialized():
        return
    store, cuda = None, device().type == "cuda"
    if os.environ.get("LOCAL_WORLD_SIZE") == str(count):  # all are on this machine
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            store = _loopback_store(rank, count)
    if cuda:
        torch.cuda.set_device(device())
    with _talking():
        distributed.init_process_group(
            "nccl" if cuda else "gloo", None, _LONGEST_WAIT, count, rank, store
        )
    atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    log.info("Training in %d processes, on %s.", count, device().type)


def _loopback_store(rank: int, count: int) -> TCPStore:
    """torch's own would listen on every interface, whatever address it is given."""
    port = int(os.environ["MASTER_PORT"])
    listener = None if rank else socket.create_server((_LOOPBACK, port)).detach()
    with _talking():
        return TCPStore(_LOOPBACK, port, count, not rank, _LONGEST_WAIT, master_listen_fd=listener)


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise WayloreError(f"Lost touch with another training process: {cause}") from error


def decided(*values: float) -> list[float]:
    """The main process's values, for whatever rests on a clock, a file or rounding."""
    if processes.count() == 1:
        return list(values)
    told = torch.tensor(values, dtype=torch.float64, device=device())
    with _talking():
        distributed.broadcast(told, 0)
    return told.tolist()


def handed_out(read: Callable[[], bytes | None]) -> bytes | None:
    """What the main process reads."""
    content = read() if is_main() else None
    [size] = decided(len(content or b""))
    if processes.count() == 1 or not size:
        return content
    told = torch.frombuffer(bytearray(content or int(size)), dtype=torch.uint8).to(device())
    with _talking():
        distributed.broadcast(told, 0)
    return told.cpu().numpy().tobytes()


def check_same(work: str) -> None:
    """Shares of different batches would make a model of nothing."""
    if processes.count() > 1:
        digest = torch.tensor([list(hashlib.sha256(work.encode()).digest())], device=device())
        if (torch.cat(_from_each(digest)) != digest).any():
            raise InputError("Every process must be given the same trips, map, options and seed.")


def batch_loss(loss: Callable[[Ints], Tensor], rows: Ints) -> Tensor:
    """The loss of all these rows, with the part of its gradient that is due to this process."""
    count = processes.count()
    if count == 1:
        return loss(rows)
    if len(rows) < count:  # too few to share out, so the main process's gradient counts
        return (found := loss(rows)).lerp(found.detach(), float(not is_main()))
    token = _SPLIT.set(True)
    try:
        return loss(np.array_split(rows, count)[processes.rank()])
    finally:
        _SPLIT.reset(token)


def whole(values: Tensor) -> Tensor:
    """Inside `batch_loss`, the rows of all processes in order. Gradients reach only one's own."""
    return whole_and_own(values)[0]


def whole_and_own(values: Tensor) -> tuple[Tensor, slice]:
    """`whole`, and where these rows are in it."""
    if not _SPLIT.get():
        return values, slice(None)
    sizes = torch.cat(_from_each(torch.tensor([len(values)], device=values.device))).tolist()
    padded = values.new_zeros(max(1, *sizes), *values.shape[1:])
    padded[: len(values)] = values.detach()
    parts = [part[:size] for part, size in zip(_from_each(padded), sizes, strict=True)]
    parts[processes.rank()], first = values, sum(sizes[: processes.rank()])
    return torch.cat(parts), slice(first, first + len(values))


def _from_each(values: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(values) for _ in range(processes.count())]
    with _talking():
        distributed.all_gather(parts, values)
    return parts


def add_up_gradients(weights: list[nn.Parameter]) -> None:
    """A weight that no process's loss reached stays without one, and so does not decay."""
    if processes.count() == 1:
        return
    own = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
    reached = own[0].new_tensor([weight.grad is not None for weight in weights])
    flat = torch.cat([reached, *(gradient.ravel() for gradient in own)])
    with _talking():
        distributed.all_reduce(flat)
    reached, *totals = torch.split(flat, [len(weights), *(weight.numel() for weight in weights)])
    for weight, total, used in zip(weights, totals, reached.tolist(), strict=True):
        weight.grad = total.view_as(weight) if used else None
