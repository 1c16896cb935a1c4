"""What to tell a user who lacks an optional extra."""

from waylore.errors import UnavailableError


def missing_extra(extra: str, need: str, otherwise: str = "") -> UnavailableError:
    """The error for `need`, which completes a sentence as "Plots need" does.

    The command lists the extra's own packages. Waylore is on no registry, so a command with its
    name could fetch a stranger's package, and one with "." works only in a checkout.
    """
    from importlib.metadata import requires

    lines = (line.partition(";") for line in requires("waylore") or ())
    packages = " ".join(f'"{package}"' for package, _, marker in lines if repr(extra) in marker)
    return UnavailableError(f'{need} the extra "{extra}"{otherwise}: `pip install {packages}`.')
