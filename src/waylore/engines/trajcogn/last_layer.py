"""The last layer, worked out only where it is read: nothing will attend to its results."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from waylore.engines.trajcogn.packing import LAYOUT, unpack

# What the families of causal models call their parts.
_STACKS = ("h", "layers")
_AFTER_ATTENTION = ("attn.c_proj", "self_attn.o_proj", "attention.dense", "mlp")


def spare_last_layer(model: Any) -> None:
    """Change a model that attends over packed prompts, and has LoRA."""
    for stack in _STACKS:
        for block in getattr(model, stack, [])[-1:]:
            for name, part in list(block.named_modules()):
                if name in _AFTER_ATTENTION:
                    block.set_submodule(name, _WhereRead(part))
            if type(block) is GPT2Block:
                block.__class__ = _LastGpt2Block


def _spread(found: Tensor, tokens: int) -> Tensor:
    """[R, D] to [1, N, D], with zeros where nothing is read."""
    return found.new_zeros(tokens, found.shape[1]).index_copy_(0, LAYOUT.get().read, found)[None]


class _WhereRead(nn.Module):
    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, states: Tensor) -> Tensor:
        return _spread(self.part(states.index_select(1, LAYOUT.get().read))[0], states.shape[1])


class _LastGpt2Block(GPT2Block):  # type: ignore[no-untyped-call]
    """With one query to a prompt, keys and values need not be made for each token.

    The query is carried back through the key map instead, and the value map is applied to the
    weighted mean of the inputs. Families with rotary positions cannot do so.
    """

    def forward(self: Any, states: Tensor, *arguments: Any, **options: Any) -> Any:
        grid, home, read = LAYOUT.get()
        if len(read) > len(grid):
            return super().forward(states, *arguments, **options)
        fused, heads, inputs = self.attn.c_attn, self.attn.num_heads, self.ln_1(states[0])
        # The fused map is a sum of products of [N, I] and [I, 3 * D].
        terms = [(inputs, fused.base_layer.weight)]
        if not fused.merged:
            narrow = fused.lora_A.default(inputs) * fused.scaling["default"]
            terms.append((narrow, fused.lora_B.default.weight.T))
        places, width = home[read, None], grid.shape[1]
        rows, later = grid[places[:, 0] // width], torch.arange(width).to(places) > places % width
        parts = [
            (x[read], unpack(x, rows), *w.unflatten(1, (3, heads, -1)).unbind(1)) for x, w in terms
        ]
        query_bias, _, value_bias = fused.base_layer.bias.view(3, heads, -1)
        query = query_bias + sum(torch.einsum("ri,ihe->rhe", own, w) for own, _, w, _, _ in parts)
        scores = sum(torch.einsum("rhe,ihe->rhi", query, w) @ x.mT for _, x, _, w, _ in parts)
        weights = (scores * self.attn.scaling).masked_fill(later[:, None], -torch.inf).softmax(2)
        mixed = value_bias + sum(
            torch.einsum("rhi,ihe->rhe", weights @ x, w) for _, x, _, _, w in parts
        )
        found = states[0, read] + self.attn.c_proj.part(mixed.flatten(1))
        return _spread(found + self.mlp.part(self.ln_2(found)), states.shape[1])
