"""Where the network runs, in what precision, and on how many threads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env

from waylore._core import processes
from waylore._core.threads import JOBS
from waylore.errors import InputError


def device() -> torch.device:
    """CUDA or MPS if there is one, unless ACCELERATE_USE_CPU is set."""
    cpu = parse_flag_from_env("ACCELERATE_USE_CPU")
    if processes.count() == 1:
        with processes.alone():
            return torch.device(PartialState(cpu=cpu).device)
    # `PartialState` would wait for the other processes, though only this one may be predicting.
    if cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    number, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if number >= gpus:
        raise InputError(f"Each process needs a GPU of its own: pass --num_processes {gpus}.")
    return torch.device("cuda", number)


def precision() -> torch.dtype:
    """bfloat16 where the hardware multiplies it. Emulated, it is several times slower."""
    if device().type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        flags = torch.cpu.get_capabilities()
        native = device().type == "cpu" and bool(flags.get("avx512_bf16") or flags.get("amx_bf16"))
    return torch.bfloat16 if native else torch.float32


@contextmanager
def capped_threads() -> Iterator[None]:
    """Keep torch to the user's `jobs`."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(JOBS.get() or before, before))
    try:
        yield
    finally:
        torch.set_num_threads(before)
