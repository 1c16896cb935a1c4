"""The frozen language model with LoRA, run on no token that it need not see."""

from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from waylore.engines.trajcogn.last_layer import spare_last_layer
from waylore.engines.trajcogn.packing import LAYOUT, PACKED, Layout
from waylore.engines.trajcogn.presets import Config
from waylore.errors import InputError

# What the families of causal models call the maps to queries, keys and values.
_ATTENTION_MAPS = ("c_attn", "qkv_proj", "query_key_value", "q_proj", "k_proj", "v_proj")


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
        if self.packs:
            spare_last_layer(model)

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
            LAYOUT.set(layout)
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
        self.model.set_attn_implementation(PACKED)
        self.packs = True
        if not torch.allclose(self(*probe), expected, atol=1e-3, rtol=1e-3):
            self.model.set_attn_implementation(usual)
            self.packs = False

    def merge(self) -> None:
        """Fold LoRA into the frozen weights, once training is over."""
        for module in self.modules():
            if isinstance(module, LoraLayer):
                module.merge(safe_merge=True)  # into a copy, since the backbone is shared

    def lower(self, dtype: torch.dtype) -> None:
        """Keep the frozen matrices in the precision that they will be multiplied in."""
        self.dtype = dtype
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | Conv1D) and "lora_" not in name:
                module.to(dtype)
