"""The pretrained language model, from a folder or from the Hugging Face cache or hub."""

import copy
import hashlib
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, AutoTokenizer

from waylore.engines.trajcogn.presets import Config
from waylore.language.pretrained import load_pretrained, weight_options

_LONGEST_PHRASE = 96
"""In tokens. Names in some scripts take three for each letter, and would overflow the context."""
_FINAL_NORMS = ("ln_f", "norm", "final_layer_norm", "final_layernorm")


class Backbone(NamedTuple):
    """A pretrained model cut to its first layers."""

    model: Any
    tokenizer: Any
    digest: str

    def tokens(self, texts: list[str]) -> list[list[int]]:
        """A name that spells a control token stays plain text."""
        options = {"add_special_tokens": False, "split_special_tokens": True}
        return [ids[:_LONGEST_PHRASE] for ids in self.tokenizer(texts, **options)["input_ids"]]

    def twin(self) -> Any:
        """A model for one network to rebuild. Its weights are shared: none may change in place."""
        shared = {id(own): nn.Parameter(own.data, False) for own in self.model.parameters()}
        return copy.deepcopy(self.model, shared)


def load_backbone(config: Config) -> Backbone:
    """On the CPU, in float32."""
    return load_pretrained(config.backbone, Config.backbone, partial(_load, config.layers))


def _load(layers: int, name: str, source: dict[str, Any]) -> Backbone:
    shape = AutoConfig.from_pretrained(name, **source)
    if cut := layers < getattr(shape, "num_hidden_layers", 0):
        shape.num_hidden_layers = layers
    if getattr(shape, "layer_types", None):
        shape.layer_types = shape.layer_types[:layers]
    if getattr(shape, "activation_function", None) == "gelu_new":
        shape.activation_function = "gelu_pytorch_tanh"  # the same, as one operation
    model = AutoModel.from_pretrained(
        name, config=shape, dtype=torch.float32, **weight_options(source), **source
    )
    tokenizer = AutoTokenizer.from_pretrained(name, **source)
    backbone = Backbone(model.requires_grad_(False), tokenizer, _digest(model))
    if not backbone.tokens(["trip"])[0]:  # transformers makes an empty one if the files are absent
        raise OSError("its tokenizer is missing")
    for norm in _FINAL_NORMS:
        if cut and hasattr(model, norm):  # its own is scaled for its last layer, which is gone
            setattr(model, norm, nn.LayerNorm(shape.hidden_size, elementwise_affine=False))
    return backbone


def _digest(model: nn.Module) -> str:
    """Of the first rows of every weight, which any training would have changed."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().flatten()[:4096].numpy().tobytes())
    return digest.hexdigest()
