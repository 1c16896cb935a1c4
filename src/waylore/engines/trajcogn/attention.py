"""Packed attention and a pruned last layer: two ways to get the same hidden states faster.

A batch is packed into one sequence, without padding and with each shared prefix stored once. Only
attention has to unpack it, since the rest of a layer works token by token. transformers passes the
model's keyword argument `layout` on to the blocks and to the attention function.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

PACKED_ATTENTION = "waylore_packed"
"""The name to give to a model's `set_attn_implementation`."""
_LLAMA_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


class PackedLayout(NamedTuple):
    """How N packed tokens make up B prompts of at most L tokens."""

    grid: Tensor  # [B, L] the packed token at each position; arbitrary past a prompt's end
    home: Tensor  # [N] one position of each packed token, in the flattened grid
    read: Tensor  # [R] the distinct packed tokens whose hidden states are needed


def _unpack(values: Tensor, grid: Tensor) -> Tensor:
    """[N, ...] to [B, L, ...]."""
    return values.index_select(0, grid.ravel()).view(*grid.shape, *values.shape[1:])


def _packed_attention(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, **options: Any
) -> tuple[Tensor, None]:
    """[1, H, N, E] in and [1, N, H, E] out, as transformers' attention interface requires."""
    layout = options["layout"]
    query, key, value = (
        _unpack(part[0].transpose(0, 1), layout.grid).transpose(1, 2)
        for part in (query, key, value)
    )  # [B, H, L, E]
    mixed = nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=options.get("scaling"), enable_gqa=True
    )
    return mixed.transpose(1, 2).flatten(0, 1).index_select(0, layout.home)[None], None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)


def prune_last_block(model: Any) -> None:
    """Compute the last block's output only for the tokens that are read, in the families known.

    Nothing attends to that output. The model must already have packed attention and LoRA.
    """
    if model.config.model_type == "gpt2":
        model.h[-1] = _PrunedGpt2Block(model.h[-1])
    elif model.config.model_type in _LLAMA_FAMILIES:
        model.layers[-1] = _PrunedLlamaBlock(model.layers[-1])


def _scatter(rows: Tensor, layout: PackedLayout) -> Tensor:
    """[R, D] to [1, N, D], with zeros for the tokens that are not read."""
    return rows.new_zeros(len(layout.home), rows.shape[1]).index_copy_(0, layout.read, rows)[None]


class _PrunedLlamaBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.self_attn = block.self_attn  # saved LoRA weights carry this name
        self.ln_1, self.ln_2 = block.input_layernorm, block.post_attention_layernorm
        self.mlp, self.projection = block.mlp, block.self_attn.o_proj
        self.self_attn.o_proj = nn.Identity()

    def forward(self, states: Tensor, *, layout: PackedLayout, **options: Any) -> Tensor:
        mixed, _ = self.self_attn(self.ln_1(states), layout=layout, **options)  # [1, N, H * E]
        rows = states[0, layout.read] + self.projection(mixed[0, layout.read])  # [R, D]
        return _scatter(rows + self.mlp(self.ln_2(rows)), layout)


class _PrunedGpt2Block(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.attn = block.attn  # saved LoRA weights carry this name
        self.ln_1, self.ln_2 = block.ln_1, block.ln_2
        self.mlp, self.projection = block.mlp, block.attn.c_proj
        self.attn.c_proj = nn.Identity()

    def forward(self, states: Tensor, *_: Any, layout: PackedLayout, **__: Any) -> Tensor:
        if len(layout.read) > len(layout.grid):
            mixed = self.attn(self.ln_1(states), layout=layout)[0][0, layout.read]  # [R, D]
        else:
            mixed = self._attend_once_per_prompt(self.ln_1(states[0]), layout)  # [R, D]
        rows = states[0, layout.read] + self.projection(mixed)
        return _scatter(rows + self.mlp(self.ln_2(rows)), layout)

    def _attend_once_per_prompt(self, inputs: Tensor, layout: PackedLayout) -> Tensor:
        """With one query per prompt, keys and values need not be computed for each token.

        The query is multiplied by the transposed key matrix instead, and the value matrix is
        applied to the weighted mean of the inputs. Rotary positions would not allow this.
        """
        (grid, home, read), qkv, heads = layout, self.attn.c_attn, self.attn.num_heads
        # The projection is a sum of products [N, I] @ [I, 3 * D]: the frozen one and LoRA's.
        terms = [(inputs, qkv.base_layer.weight)]
        if not qkv.merged:
            low_rank = qkv.lora_A.default(inputs) * qkv.scaling["default"]
            terms.append((low_rank, qkv.lora_B.default.weight.T))
        position, length = home[read, None], grid.shape[1]
        prompts = grid[position[:, 0] // length]  # [R, L]
        future = torch.arange(length).to(position) > position % length  # [R, L]
        parts = [
            (x[read], _unpack(x, prompts), *w.unflatten(1, (3, heads, -1)).unbind(1))
            for x, w in terms
        ]  # [R, I], [R, L, I], and the query, key and value matrices [I, H, E]
        query_bias, _, value_bias = qkv.base_layer.bias.view(3, heads, -1)
        query = query_bias + sum(torch.einsum("ri,ihe->rhe", own, w) for own, _, w, _, _ in parts)
        scores = sum(torch.einsum("rhe,ihe->rhi", query, w) @ x.mT for _, x, _, w, _ in parts)
        weights = (scores * self.attn.scaling).masked_fill(future[:, None], -torch.inf).softmax(2)
        mixed: Tensor = value_bias + sum(
            torch.einsum("rhi,ihe->rhe", weights @ x, w) for _, x, _, _, w in parts
        )
        return mixed.flatten(1)
