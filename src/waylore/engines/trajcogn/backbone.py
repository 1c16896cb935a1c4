"""The pretrained language model, from a folder or from the Hugging Face cache or hub."""

import copy
import hashlib
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, AutoTokenizer

from waylore.engines.trajcogn.config import Hyperparameters
from waylore.language.pretrained import load_pretrained, weight_options

_MAX_PHRASE_TOKENS = 96
"""Names in some scripts take three tokens for each letter, and would overflow the context."""
_FINAL_NORMS = ("ln_f", "norm", "final_layer_norm", "final_layernorm")


class Backbone(NamedTuple):
    """A frozen pretrained model, truncated to its first layers."""

    model: Any
    tokenizer: Any
    digest: str

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """Token ids. A POI name that spells a special token stays plain text."""
        options = {"add_special_tokens": False, "split_special_tokens": True}
        return [ids[:_MAX_PHRASE_TOKENS] for ids in self.tokenizer(texts, **options)["input_ids"]]

    def copy_model(self) -> Any:
        """A copy whose modules may be replaced. It shares the weights: change none in place."""
        shared = {id(own): nn.Parameter(own.data, False) for own in self.model.parameters()}
        return copy.deepcopy(self.model, shared)


def load_backbone(params: Hyperparameters) -> Backbone:
    """Load it on the CPU, in float32."""
    return load_pretrained(params.backbone, Hyperparameters.backbone, partial(_load, params.layers))


def _load(layers: int, name: str, source: dict[str, Any]) -> Backbone:
    config = AutoConfig.from_pretrained(name, **source)
    if truncated := layers < getattr(config, "num_hidden_layers", 0):
        config.num_hidden_layers = layers
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layers]
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # the same function, fused
    model = AutoModel.from_pretrained(
        name, config=config, dtype=torch.float32, **weight_options(source), **source
    )
    tokenizer = AutoTokenizer.from_pretrained(name, **source)
    backbone = Backbone(model.requires_grad_(False).eval(), tokenizer, _digest(model))
    if not backbone.tokenize(["trip"])[0]:  # without its files, transformers makes an empty one
        raise OSError("its tokenizer is missing")
    for norm in _FINAL_NORMS:
        if truncated and hasattr(model, norm):  # its weights suit the last layer, which is gone
            setattr(model, norm, nn.LayerNorm(config.hidden_size, elementwise_affine=False))
    return backbone


def _digest(model: nn.Module) -> str:
    """A hash of the first values of every weight, which any training would have changed."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().flatten()[:4096].numpy().tobytes())
    return digest.hexdigest()
