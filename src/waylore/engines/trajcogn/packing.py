"""Attention over packed prompts: one row without padding, where a shared beginning is there once.

Every other part of a layer treats tokens one by one, so only attention has to unpack them.
"""

from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface

PACKED = "waylore_packed"
"""The name under which transformers finds it."""


class Layout(NamedTuple):
    """N tokens that make up B prompts of at most L."""

    grid: Tensor  # [B, L] the token in each place; any token past a prompt's end
    home: Tensor  # [N] a place of each token, in the flattened grid
    read: Tensor  # [R] the tokens whose hidden states are wanted, each once


LAYOUT: ContextVar[Layout] = ContextVar("layout")
"""That of the tokens now passing through a model."""


def unpack(values: Tensor, grid: Tensor) -> Tensor:
    """[N, ...] to [B, L, ...]."""
    return values.index_select(0, grid.ravel()).view(*grid.shape, *values.shape[1:])


def _attend(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, **options: Any
) -> tuple[Tensor, None]:
    """[1, H, N, E] in and [1, N, H, E] out, as transformers' attention interface has it."""
    grid, home, _read = LAYOUT.get()
    query, key, value = (
        unpack(part[0].transpose(0, 1), grid).transpose(1, 2) for part in (query, key, value)
    )  # [B, H, L, E]
    mixed = nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=options.get("scaling"), enable_gqa=True
    )
    return mixed.transpose(1, 2).flatten(0, 1).index_select(0, home)[None], None


AttentionInterface.register(PACKED, _attend)
