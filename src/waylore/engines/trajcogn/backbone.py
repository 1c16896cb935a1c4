"""The pretrained language model, from a folder or from the Hugging Face cache or hub."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from logging import ERROR
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, AutoTokenizer, logging

from waylore.engines.trajcogn.network import Backbone, Config, Words
from waylore.engines.trajcogn.prompt import HEADS, PATTERN_WORDS
from waylore.errors import InputError, UnavailableError
from waylore.progress import log

# What the families of causal models call their parts.
_BLOCKS = ("h", "layers")
_FINAL_NORMS = ("ln_f", "norm", "final_layer_norm", "final_layernorm")
_ATTENTION_MAPS = ("c_attn", "qkv_proj", "query_key_value", "q_proj", "k_proj", "v_proj")


def full_name(backbone: str) -> str:
    """A hub name as it is, or a folder's full path, so that a saved model finds it again."""
    folder = Path(backbone).expanduser()
    return str(folder.resolve()) if folder.is_dir() else backbone


def load_backbone(config: Config, suffix: str) -> Backbone:
    """The first layers of the language model, and the prompt in its tokens."""
    try:  # a model already on this machine should not wait for a network
        return _load(config, suffix, cached=True)
    except OSError as error:
        if Path(config.backbone).is_absolute():
            raise InputError(f"No language model in {config.backbone}: {_cause(error)}") from error
        log.info("Downloading %s, once.", config.backbone)
    try:
        return _load(config, suffix, cached=False)
    except OSError as error:
        # Only the default may be done without: a name that the user gave must be put right.
        kind = UnavailableError if config.backbone == Config.backbone else InputError
        raise kind(f"{config.backbone} could not be downloaded: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _load(config: Config, suffix: str, cached: bool) -> Backbone:
    source: dict[str, Any] = {"local_files_only": cached, "trust_remote_code": False}
    try:
        with _quietly(bars=not cached):
            shape = AutoConfig.from_pretrained(config.backbone, **source)
            shape.num_hidden_layers = config.layers
            if getattr(shape, "layer_types", None):
                shape.layer_types = shape.layer_types[: config.layers]
            if getattr(shape, "activation_function", None) == "gelu_new":
                shape.activation_function = "gelu_pytorch_tanh"  # the same, as one operation
            model = AutoModel.from_pretrained(
                config.backbone, config=shape, dtype=torch.float32, use_safetensors=True, **source
            )
            tokenizer = AutoTokenizer.from_pretrained(config.backbone, **source)
    except ValueError as error:
        raise InputError(f"{config.backbone} cannot be a backbone: {_cause(error)}") from error
    ending, patterns = (
        tokenizer(list(texts), add_special_tokens=False)["input_ids"]
        for texts in ([suffix], PATTERN_WORDS)
    )
    if not ending[0]:  # transformers makes an empty tokenizer when the files are absent
        raise OSError("its tokenizer is missing")
    words = Words(tokenizer(list(HEADS))["input_ids"], ending[0], patterns)
    return Backbone(model, words, *_parts(model, config.backbone), _digest(model))


def _parts(model: nn.Module, name: str) -> tuple[str, str, list[str]]:
    leaves = {path.rpartition(".")[2] for path, _ in model.named_modules()}
    blocks, norms = (
        [part for part in parts if hasattr(model, part)] for parts in (_BLOCKS, _FINAL_NORMS)
    )
    maps = [part for part in _ATTENTION_MAPS if part in leaves]
    if not (blocks and norms and maps and hasattr(getattr(model, blocks[0])[-1], "mlp")):
        raise InputError(f"{name} is not a causal language model laid out like GPT-2 or Llama.")
    return blocks[0], norms[0], maps


def _digest(model: nn.Module) -> str:
    """Of the first rows of every weight, which any training would have changed."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().flatten()[:4096].numpy().tobytes())
    return digest.hexdigest()


@contextmanager
def _quietly(bars: bool) -> Iterator[None]:
    """Or transformers would list every layer that is left out."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(ERROR)
    if not bars:
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()  # type: ignore[no-untyped-call]
