"""The exceptions that name a user's mistake. The command line prints them and exits with 2."""


class WayloreError(Exception):
    """Something the user can put right; the message says what."""


class InputError(WayloreError, ValueError):
    """A file, frame or option that cannot be used as given."""


class OutputError(WayloreError):
    """A place that cannot, or must not, be written to."""


class ModelError(WayloreError):
    """A saved model that is damaged, or that does not fit the question."""


class UnavailableError(WayloreError):
    """An optional extra or a pretrained model that this machine does not have."""
