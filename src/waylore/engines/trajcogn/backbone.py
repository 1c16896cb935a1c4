"""The pretrained language model, from the Hugging Face cache or hub."""

from logging import ERROR
from typing import Any

from transformers import AutoModel, AutoTokenizer, logging

from waylore.engines.trajcogn.network import Config, Words
from waylore.engines.trajcogn.prompt import HEADS, PATTERN_WORDS
from waylore.errors import UnavailableError
from waylore.progress import log


def load_backbone(config: Config, suffix: str) -> tuple[Any, Words]:
    """The first layers of the language model, and the prompt in its tokens."""
    try:  # a model already on this machine should not wait for a network
        return _load(config, suffix, cached=True)
    except OSError:
        log.info("Downloading %s (about 550 MB, once).", config.backbone)
    try:
        return _load(config, suffix, cached=False)
    except OSError as error:
        cause = str(error).partition("\n")[0]
        raise UnavailableError(f"{config.backbone} could not be downloaded: {cause}") from error


def _load(config: Config, suffix: str, cached: bool) -> tuple[Any, Words]:
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(ERROR)  # or it would list every layer that is left out
    if cached:
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        model = AutoModel.from_pretrained(
            config.backbone,
            n_layer=config.layers,
            activation_function="gelu_pytorch_tanh",  # GPT-2's own, as one fused operation
            use_safetensors=True,
            local_files_only=cached,
        )
        tokenizer = AutoTokenizer.from_pretrained(config.backbone, local_files_only=cached)
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()  # type: ignore[no-untyped-call]
    heads, ending, patterns = (
        tokenizer(list(texts))["input_ids"] for texts in (HEADS, [suffix], PATTERN_WORDS)
    )
    if not ending[0]:  # transformers makes an empty tokenizer when the files are absent
        raise OSError("its tokenizer is missing")
    return model, Words(heads, ending[0], patterns)
