"""The pretrained language model, from a folder or from the Hugging Face cache or hub."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from logging import ERROR
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, AutoTokenizer, logging

from waylore.engines.trajcogn.config import Config
from waylore.errors import InputError, UnavailableError
from waylore.progress import log

_FINAL_NORMS = ("ln_f", "norm", "final_layer_norm", "final_layernorm")


class Backbone(NamedTuple):
    """A pretrained model cut to its first layers."""

    model: Any
    tokenizer: Any
    digest: str

    def tokens(self, texts: list[str]) -> list[list[int]]:
        """A name that spells a control token stays plain text."""
        options = {"add_special_tokens": False, "split_special_tokens": True}
        return list(self.tokenizer(texts, **options)["input_ids"])


def load_backbone(config: Config) -> Backbone:
    """A copy of its own for each network, which changes it."""
    try:  # a model already on this machine should not wait for a network
        return _load(config, cached=True)
    except OSError as error:
        if Path(config.backbone).is_absolute():
            raise InputError(f"No language model in {config.backbone}: {_cause(error)}") from error
        log.info("Downloading %s, once.", config.backbone)
    try:
        return _load(config, cached=False)
    except OSError as error:
        # Only the default may be done without: a name that the user gave must be put right.
        kind = UnavailableError if config.backbone == Config.backbone else InputError
        raise kind(f"{config.backbone} could not be downloaded: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _load(config: Config, cached: bool) -> Backbone:
    source: dict[str, Any] = {"local_files_only": cached, "trust_remote_code": False}
    try:
        with _quietly(bars=not cached):
            shape = AutoConfig.from_pretrained(config.backbone, **source)
            if cut := config.layers < shape.num_hidden_layers:
                shape.num_hidden_layers = config.layers
            if getattr(shape, "layer_types", None):
                shape.layer_types = shape.layer_types[: config.layers]
            if getattr(shape, "activation_function", None) == "gelu_new":
                shape.activation_function = "gelu_pytorch_tanh"  # the same, as one operation
            model = AutoModel.from_pretrained(
                config.backbone, config=shape, dtype=torch.float32, use_safetensors=True, **source
            )
            tokenizer = AutoTokenizer.from_pretrained(config.backbone, **source)
    except (ValueError, AttributeError) as error:
        raise InputError(f"{config.backbone} cannot be a backbone: {_cause(error)}") from error
    backbone = Backbone(model.requires_grad_(False), tokenizer, _digest(model))
    if not backbone.tokens(["trip"])[0]:  # transformers makes an empty one if the files are absent
        raise OSError("its tokenizer is missing")
    for name in _FINAL_NORMS:
        if cut and hasattr(model, name):  # its own is scaled for its last layer, which is gone
            setattr(model, name, nn.LayerNorm(shape.hidden_size, elementwise_affine=False))
    return backbone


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
