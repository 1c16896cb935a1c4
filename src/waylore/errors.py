"""Errors that the user can correct. The command line prints them and exits with 2."""


class WayloreError(Exception):
    """The base of Waylore's errors. The message says what to correct."""


class InputError(WayloreError, ValueError):
    """A file, frame or option that cannot be used as given."""


class OutputError(WayloreError):
    """An output path that cannot, or must not, be written to."""


class ModelError(WayloreError):
    """A saved model that is damaged, or that does not suit the task or the trips."""


class UnavailableError(WayloreError):
    """An optional extra or a pretrained model that this machine does not have."""


def missing_extra(extra: str, need: str, otherwise: str = "") -> UnavailableError:
    """The error for an extra that is not installed. `need` begins the message: "Plots need".

    The pip command lists the extra's own packages. Waylore is on no registry, so installing it by
    name could fetch someone else's package, and "." works only in a checkout.
    """
    from importlib.metadata import requires

    lines = (line.partition(";") for line in requires("waylore") or ())
    packages = " ".join(f'"{package}"' for package, _, marker in lines if repr(extra) in marker)
    return UnavailableError(f'{need} the extra "{extra}"{otherwise}: `pip install {packages}`.')
