"""The frozen language model with LoRA, run on no token that it need not see.

Prompts are packed into one row without padding, and a beginning that several share is there once.
Every part of a layer but attention treats tokens one by one, so only attention has to unpack them.
"""

from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from waylore.engines.trajcogn.config import Config
from waylore.errors import InputError

# What the families of causal models call their parts.
_ATTENTION_MAPS = ("c_attn", "qkv_proj", "query_key_value", "q_proj", "k_proj", "v_proj")
_AFTER_ATTENTION = ("attn.c_proj", "self_attn.o_proj", "attention.dense", "mlp")
_PACKED = "waylore_packed"


class Layout(NamedTuple):
    """N tokens that make up B prompts of at most L."""

    grid: Tensor  # [B, L] the token in each place; any token past a prompt's end
    home: Tensor  # [N] a place of each token, in the flattened grid
    read: Tensor  # [R] the tokens whose hidden states are wanted, each once


_layout: ContextVar[Layout] = ContextVar("layout")


def _attend(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, **options: Any
) -> tuple[Tensor, None]:
    """[1, H, N, E] in and [1, N, H, E] out, as transformers' attention interface has it."""
    grid, home, _read = _layout.get()
    query, key, value = (
        part[0]
        .transpose(0, 1)
        .index_select(0, grid.ravel())
        .unflatten(0, grid.shape)
        .transpose(1, 2)
        for part in (query, key, value)
    )  # [B, H, L, E]
    mixed = nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=options.get("scaling"), enable_gqa=True
    )
    return mixed.transpose(1, 2).flatten(0, 1).index_select(0, home)[None], None


AttentionInterface.register(_PACKED, _attend)


class _WhereRead(nn.Module):
    """A part of the last layer, whose result nothing will attend to."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, states: Tensor) -> Tensor:
        read = _layout.get().read
        found: Tensor = self.part(states.index_select(1, read))
        return found.new_zeros(1, states.shape[1], found.shape[2]).index_copy_(1, read, found)


class Encoder(nn.Module):
    """Embedded tokens in, the hidden states of some of them out."""

    def __init__(self, config: Config, model: Any) -> None:
        super().__init__()
        self.model, self.packs, self.dtype = model.eval(), False, torch.float32
        names = {path.rpartition(".")[2] for path, _ in model.named_modules()}
        maps = [name for name in _ATTENTION_MAPS if name in names]
        if not maps or not self._is_causal():
            raise InputError(f"{config.backbone} is not a causal language model with attention.")
        self._pack_if_exact()
        lora = LoraConfig(
            r=config.lora_rank,
            lora_alpha=config.lora_alpha,
            target_modules=maps,
            fan_in_fan_out=any(isinstance(part, Conv1D) for part in model.modules()),
        )
        inject_adapter_in_model(lora, model)

    @property
    def words(self) -> Tensor:
        """[vocabulary, D]"""
        return self.model.get_input_embeddings().weight  # type: ignore[no-any-return]

    def forward(self, tokens: Tensor, layout: Layout) -> Tensor:
        """[N, D] to [R, D]."""
        grid, home, read = layout
        with torch.autocast(tokens.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            if not self.packs:
                return self._run(tokens[grid]).flatten(0, 1)[home[read]].float()
            _layout.set(layout)
            positions = home[None] % grid.shape[1]
            return self._run(tokens[None], position_ids=positions)[0].index_select(0, read).float()

    def _run(self, tokens: Tensor, **inputs: Tensor) -> Tensor:
        output = self.model(inputs_embeds=tokens, use_cache=False, **inputs)
        return output.last_hidden_state  # type: ignore[no-any-return]

    def _is_causal(self) -> bool:
        if self.model.config.is_encoder_decoder:
            return False
        first, second = self._run(self.words[torch.tensor([[11, 12], [11, 13]])])
        return torch.allclose(first[0], second[0], atol=1e-4)

    def _pack_if_exact(self) -> None:
        """A family that mixes tokens in some other way too is run on padded prompts instead."""
        grid, home = torch.tensor([[0, 1, 2], [0, 3, 4]]), torch.tensor([0, 1, 2, 4, 5])
        probe = self.words[11:16], Layout(grid, home, torch.tensor([2, 4]))
        expected, usual = self(*probe), self.model.config._attn_implementation
        if not self.model.is_backend_compatible():
            return
        self.model.set_attn_implementation(_PACKED)
        self.packs = True
        if not torch.allclose(self(*probe), expected, atol=1e-3, rtol=1e-3):
            self.model.set_attn_implementation(usual)
            self.packs = False
            return
        parts = dict(self.model.named_modules())
        for stack in ("h", "layers"):
            for name in _AFTER_ATTENTION:
                path = f"{stack}.{self.model.config.num_hidden_layers - 1}.{name}"
                if path in parts:
                    self.model.set_submodule(path, _WhereRead(parts[path]))

    def merge(self) -> None:
        """Fold LoRA into the frozen weights, once training is over."""
        for module in self.modules():
            if isinstance(module, LoraLayer):
                module.merge()

    def lower(self, dtype: torch.dtype) -> None:
        """Keep the frozen matrices in the precision that they will be multiplied in."""
        self.dtype = dtype
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | Conv1D) and "lora_" not in name:
                module.to(dtype)
