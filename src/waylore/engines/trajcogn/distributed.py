"""Data-parallel training that gives the same model as a single process.

Each process runs the network on its shard of a batch. A loss first collects what it averages or
compares with `gather`, so it is the loss of the whole batch, and the processes' gradients sum to
its gradient. That holds for a mean over examples or points, and for in-batch negatives.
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
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from waylore._core import processes
from waylore._core.arrays import Ints
from waylore._core.display import log
from waylore.engines.trajcogn.hardware import device
from waylore.errors import InputError, WayloreError

_LOOPBACK = "127.0.0.1"
_TIMEOUT = timedelta(minutes=30)
"""For a process that is alive but silent. One that has exited is noticed at once."""
_SHARDED: ContextVar[bool] = ContextVar("sharded", default=False)


def join_process_group() -> None:
    """Connect to the launcher's other processes, unless the caller's script already has."""
    rank, count = processes.rank(), processes.count()
    if count == 1 or dist.is_initialized():
        return
    store, cuda = None, device().type == "cuda"
    if os.environ.get("LOCAL_WORLD_SIZE") == str(count):  # all are on this machine
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            store = _loopback_store(rank, count)
    if cuda:
        torch.cuda.set_device(device())
    with _reporting_disconnects():
        dist.init_process_group("nccl" if cuda else "gloo", None, _TIMEOUT, count, rank, store)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    log.info("Training in %d processes, on %s.", count, device().type)


def _loopback_store(rank: int, count: int) -> TCPStore:
    """torch's default store would listen on every interface, whatever address it is given."""
    port = int(os.environ["MASTER_PORT"])
    listener = None if rank else socket.create_server((_LOOPBACK, port)).detach()
    with _reporting_disconnects():
        return TCPStore(_LOOPBACK, port, count, not rank, _TIMEOUT, master_listen_fd=listener)


@contextmanager
def _reporting_disconnects() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise WayloreError(f"Lost the connection to another training process: {cause}") from error


def broadcast(*values: float) -> list[float]:
    """The main process's values, for a decision that depends on a clock, a file or rounding."""
    if processes.count() == 1:
        return list(values)
    shared = torch.tensor(values, dtype=torch.float64, device=device())
    with _reporting_disconnects():
        dist.broadcast(shared, 0)
    return shared.tolist()


def broadcast_bytes(read: Callable[[], bytes | None]) -> bytes | None:
    """Call `read` in the main process only, and return its result in every process."""
    content = None if processes.rank() else read()
    [size] = broadcast(len(content or b""))
    if processes.count() == 1 or not size:
        return content
    shared = torch.frombuffer(bytearray(content or int(size)), dtype=torch.uint8).to(device())
    with _reporting_disconnects():
        dist.broadcast(shared, 0)
    return shared.cpu().numpy().tobytes()


def check_same_inputs(key: str) -> None:
    """Refuse processes whose keys differ: their shards would come from different batches."""
    if processes.count() > 1:
        digest = torch.tensor([list(hashlib.sha256(key.encode()).digest())], device=device())
        if (torch.cat(_all_gather(digest)) != digest).any():
            raise InputError("Every process must be given the same trips, map, options and seed.")


def sharded_loss(loss: Callable[[Ints], Tensor], rows: Ints) -> Tensor:
    """The loss of all these rows, whose gradient is the part due to this process's shard."""
    count = processes.count()
    if count == 1:
        return loss(rows)
    if len(rows) < count:  # too few to shard, so only the main process's gradient counts
        return (found := loss(rows)).lerp(found.detach(), float(processes.rank() > 0))
    token = _SHARDED.set(True)
    try:
        return loss(np.array_split(rows, count)[processes.rank()])
    finally:
        _SHARDED.reset(token)


def gather(values: Tensor) -> Tensor:
    """Inside `sharded_loss`, all processes' rows in order. Only the local rows get gradients."""
    return gather_with_slice(values)[0]


def gather_with_slice(values: Tensor) -> tuple[Tensor, slice]:
    """`gather`, and the slice of the result that holds this process's rows."""
    if not _SHARDED.get():
        return values, slice(None)
    sizes = torch.cat(_all_gather(torch.tensor([len(values)], device=values.device))).tolist()
    padded = values.new_zeros(max(1, *sizes), *values.shape[1:])
    padded[: len(values)] = values.detach()
    parts = [part[:size] for part, size in zip(_all_gather(padded), sizes, strict=True)]
    parts[processes.rank()], first = values, sum(sizes[: processes.rank()])
    return torch.cat(parts), slice(first, first + len(values))


def _all_gather(values: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(values) for _ in range(processes.count())]
    with _reporting_disconnects():
        dist.all_gather(parts, values)
    return parts


def sum_gradients(weights: list[nn.Parameter]) -> None:
    """All-reduce. A weight that has a gradient in no process keeps none, and so does not decay."""
    if processes.count() == 1:
        return
    own = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
    reached = own[0].new_tensor([weight.grad is not None for weight in weights])
    flat = torch.cat([reached, *(gradient.ravel() for gradient in own)])
    with _reporting_disconnects():
        dist.all_reduce(flat)
    reached, *totals = torch.split(flat, [len(weights), *(weight.numel() for weight in weights)])
    for weight, total, used in zip(weights, totals, reached.tolist(), strict=True):
        weight.grad = total.view_as(weight) if used else None
