"""Where the network runs, in what precision, and on how many threads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate.utils import parse_flag_from_env

from waylore._core import processes
from waylore._core.threads import JOBS
from waylore.errors import InputError


def device() -> torch.device:
    """An accelerator if there is one, unless ACCELERATE_USE_CPU is set."""
    # Not accelerate's `PartialState`: it is global, and under a launcher it waits for the other
    # processes, though only this one may be predicting.
    cpu = parse_flag_from_env("ACCELERATE_USE_CPU")
    found = None if cpu else torch.accelerator.current_accelerator(check_available=True)
    if found is not None and processes.count() == 1:
        return found
    if found is None or found.type != "cuda":
        return torch.device("cpu")
    index, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if index >= gpus:
        raise InputError(f"Each process needs its own GPU: launch at most {gpus} on this machine.")
    return torch.device("cuda", index)


def precision() -> torch.dtype:
    """bfloat16 where the hardware supports it natively. Emulated, it is several times slower."""
    if device().type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        flags = torch.cpu.get_capabilities()
        native = device().type == "cpu" and bool(flags.get("avx512_bf16") or flags.get("amx_bf16"))
    return torch.bfloat16 if native else torch.float32


@contextmanager
def capped_threads() -> Iterator[None]:
    """Limit torch's threads to the user's `jobs`."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(JOBS.get() or before, before))
    try:
        yield
    finally:
        torch.set_num_threads(before)
