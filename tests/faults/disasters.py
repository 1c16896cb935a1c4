"""Real kills, real failed writes, and damaged bytes."""

import itertools
import os
import random
import resource
import signal
import sys
import time
import traceback
import warnings
from contextlib import contextmanager
from unittest.mock import patch

from waylore._io.files import sweep


def forked(work):
    """Start `work` in a copy of this process. It must need no threads."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child:
        return child
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def kills(folder, prepare, work):
    """Prepare, and SIGKILL `work` before its first file operation; then its second, and so on.

    After each, a later run must clear up all that is hidden in `folder`.
    """

    def killed_at(step):
        steps = itertools.count()

        def kill_at_step(event, _):
            if event.startswith(("open", "os.", "fcntl.")) and next(steps) == step:
                signal.raise_signal(signal.SIGKILL)

        sys.addaudithook(kill_at_step)
        work()

    for step in range(300):
        prepare()
        code = exit_code(forked(lambda step=step: killed_at(step)))
        assert code in (0, -signal.SIGKILL)
        yield
        for left in folder.glob(".*"):
            os.utime(left, (time.time() - 120,) * 2)
        sweep(folder)
        assert not list(folder.glob(".*"))
        if code == 0:
            return
    raise AssertionError("The work never ends.")


@contextmanager
def room_for(size):
    """No file can grow beyond `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with patch.object(sys, "dont_write_bytecode", True):  # Python would keep a cut-off .pyc
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def flipped(content, at, bits=1):
    return content[:at] + bytes([content[at] ^ bits]) + content[at + 1 :]


def damaged(content, count, seed=0):
    """Copies of which a quarter are cut short, and the rest have a flipped bit."""
    generator = random.Random(seed)
    for number in range(count):
        at = generator.randrange(len(content))
        yield flipped(content, at, 1 << generator.randrange(8)) if number % 4 else content[:at]
