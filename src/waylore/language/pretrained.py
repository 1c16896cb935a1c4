"""Loading a pretrained model from a folder, or from the Hugging Face cache or hub."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from waylore._core.display import log
from waylore.errors import InputError, UnavailableError

T = TypeVar("T")


def full_name(model: str) -> str:
    """A hub name as it is, or a folder's full path, so that a saved model finds it again."""
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else model


def load_pretrained(model: str, default: str, load: Callable[[str, dict[str, Any]], T]) -> T:
    """Call `load(name, options for from_pretrained)`: offline first, then with downloads."""
    name = full_name(model)

    def attempt(cached: bool) -> T:
        try:
            with _quiet_transformers(bars=not cached):
                return load(name, {"local_files_only": cached, "trust_remote_code": False})
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{name} cannot be used here: {_cause(error)}") from error

    try:  # a model already on this machine should not wait for a network
        return attempt(cached=True)
    except OSError as error:
        if Path(name).is_absolute():
            raise InputError(f"No language model in {name}: {_cause(error)}") from error
        log.info("Downloading %s, once.", name)
    try:
        return attempt(cached=False)
    except OSError as error:
        # Callers may skip an unavailable default, but the user's own name is an input error.
        kind = UnavailableError if name == default else InputError
        raise kind(f"{name} could not be downloaded: {_cause(error)}") from error


def weight_options(options: dict[str, Any]) -> dict[str, Any]:
    """The further `from_pretrained` options for a model's weights, as opposed to its tokenizer."""
    # The PEFT adapter lookup would contact the hub even with `local_files_only`.
    adapter = {"local_files_only": options["local_files_only"]}
    return {"use_safetensors": True, "adapter_kwargs": adapter}


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0]


@contextmanager
def _quiet_transformers(bars: bool) -> Iterator[None]:
    """Stop transformers from listing every unused weight."""
    from transformers import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    if not bars:
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()  # type: ignore[no-untyped-call]
