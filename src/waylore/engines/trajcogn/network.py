"""The model, top to bottom: route tokens in, one hidden state for the task token out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache


@dataclass(frozen=True)
class Config:
    """The shape of a model. The defaults suit a laptop's processor."""

    backbone: str = "openai-community/gpt2"
    layers: int = 2
    route_tokens: int = 6
    segment_width: int = 32
    kernel: int = 5
    virtual_anchors: int = 15
    anchor_heads: int = 8
    inner_width: int = 128
    lora_rank: int = 8
    lora_alpha: int = 16


class Batch(NamedTuple):
    """B routes of T tokens."""

    week_hour: Tensor  # [B]
    channels: Tensor  # [B, T, C]
    segments: Tensor  # [N] the segments under all tokens, end to end
    weights: Tensor  # [N]
    starts: Tensor  # [B * T] into those


class Words(NamedTuple):
    """The prompt's text as token ids."""

    heads: Sequence[list[int]]
    suffix: list[int]
    patterns: Sequence[list[int]]


class Backbone(NamedTuple):
    """A pretrained model cut to its first layers, and the names of its parts."""

    model: Any
    words: Words
    blocks: str
    final_norm: str
    attention_maps: list[str]
    digest: str


class SemanticEmbedder(nn.Module):
    """Turns stretches of a route into vectors that the language model can read."""

    patterns: Tensor

    def __init__(self, config: Config, segments: int, channels: int, patterns: Tensor) -> None:
        super().__init__()
        width, inner = patterns.shape[1], config.inner_width
        self.heads = config.anchor_heads
        self.convolution = nn.Conv1d(channels, width, config.kernel)
        # Rows start at zero, so a segment that training never met adds nothing.
        self.segment = nn.EmbeddingBag(segments, config.segment_width, mode="sum")
        self.widen = nn.Linear(config.segment_width, width, bias=False)
        self.weekday, self.hour = nn.Embedding(7, width), nn.Embedding(24, width)
        for table in (self.segment, self.weekday, self.hour):
            nn.init.zeros_(table.weight)
        self.register_buffer("patterns", patterns, persistent=False)
        self.virtual = nn.Parameter(torch.randn(config.virtual_anchors, width) * patterns.std())
        self.query, self.key_value = nn.Linear(width, inner), nn.Linear(width, 2 * inner)
        self.mlp = nn.Sequential(nn.Linear(inner, inner), nn.GELU(), nn.Linear(inner, width))

    def forward(self, batch: Batch) -> Tensor:
        size, tokens, _ = batch.channels.shape
        # Padded on the left only: no token sees what comes after it.
        past = nn.functional.pad(batch.channels.mT, (self.convolution.kernel_size[0] - 1, 0))
        roads = self.segment(batch.segments, batch.starts, batch.weights).view(size, tokens, -1)
        clock = self.weekday(batch.week_hour // 24) + self.hour(batch.week_hour % 24)  # [B, D]
        points: Tensor = self.convolution(past).mT + self.widen(roads) + clock[:, None]  # [B, T, D]

        anchors = self.key_value(torch.cat([self.patterns, self.virtual]))  # [A, 2 * inner]
        key, value = anchors.view(len(anchors), 2, self.heads, -1).permute(1, 2, 0, 3)  # [H, A, E]
        query = self.query(points).view(size * tokens, self.heads, -1).transpose(0, 1)  # [H, BT, E]
        meaning = nn.functional.scaled_dot_product_attention(query, key, value)
        return points + self.mlp(meaning.transpose(0, 1).reshape(size, tokens, -1))  # type: ignore[no-any-return]


class TrajCogn(nn.Module):
    """Head sentence, route tokens, suffix words and a task token, through a frozen backbone."""

    head_mask: Tensor
    head_states: Tensor
    suffix: Tensor

    def __init__(
        self, config: Config, pretrained: Backbone, segments: int, channels: int, outputs: int
    ) -> None:
        super().__init__()
        backbone, words, self.digest = pretrained.model, pretrained.words, pretrained.digest
        backbone.requires_grad_(False)
        embeddings = backbone.get_input_embeddings().weight
        width = embeddings.shape[1]
        # There are only 168 head sentences, so their keys and values are worked out once.
        heads = pad_sequence([torch.tensor(head) for head in words.heads], True, -1)
        cache = backbone(heads.clamp(min=0), use_cache=True).cache
        states = torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])
        self.register_buffer("head_mask", heads >= 0, persistent=False)  # [168, S]
        self.register_buffer("head_states", states, persistent=False)  # [L, 2, 168, H, S, E]
        self.register_buffer("suffix", embeddings[words.suffix].mean(0), persistent=False)
        patterns = torch.stack([embeddings[word].mean(0) for word in words.patterns])
        self.embedder = SemanticEmbedder(config, segments, channels, patterns)
        self.task_token = nn.Parameter(torch.randn(width) * patterns.std())

        lora = LoraConfig(
            r=config.lora_rank,
            lora_alpha=config.lora_alpha,
            target_modules=pretrained.attention_maps,
            fan_in_fan_out="c_attn" in pretrained.attention_maps,
        )
        self.backbone = inject_adapter_in_model(lora, backbone)
        # Its own final norm is scaled for its last layer, which has been cut off.
        setattr(backbone, pretrained.final_norm, nn.LayerNorm(width, elementwise_affine=False))
        # Only the last position is read, so the last feed-forward block can pass over the others.
        last_block = getattr(backbone, pretrained.blocks)[-1]
        last_block.mlp.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:])
        self.head = nn.Sequential(nn.Linear(width, config.inner_width), nn.GELU())
        self.output = nn.Linear(config.inner_width, outputs)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        self.eval()  # no dropout, in training either

    def forward(self, batch: Batch) -> Tensor:
        route = self.embedder(batch)  # [B, T, D]
        ending = torch.stack([self.suffix, self.task_token]).expand(len(route), -1, -1)  # [B, 2, D]
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(self.head_states):
            cache.update(keys[batch.week_hour], values[batch.week_hour], layer)
        prompt, head = torch.cat([route, ending], 1), self.head_mask[batch.week_hour]
        hidden = self.backbone(
            inputs_embeds=prompt,
            cache=cache,
            attention_mask=torch.cat([head, head.new_ones(prompt.shape[:2])], 1),
            position_ids=head.sum(1, keepdim=True) + torch.arange(prompt.shape[1]),
        )
        return self.output(self.head(hidden.last_hidden_state[:, -1]))  # type: ignore[no-any-return]

    def trained(self) -> dict[str, nn.Parameter]:
        """The weights that training changes, which are all that a saved model holds."""
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def merge(self) -> None:
        """Fold LoRA into the frozen weights, once training is over."""
        for module in self.modules():
            if isinstance(module, LoraLayer):
                module.merge()
