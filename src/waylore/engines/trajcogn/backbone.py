"""The pretrained language model: loading it, and running it with LoRA on packed prompts.

A batch is packed into one sequence, without padding and with each shared prefix stored once. Only
attention has to unpack it, since the rest of a layer works token by token. transformers passes the
model's keyword argument `layout` on to the blocks and to the attention function.
"""

import copy
import hashlib
from functools import partial
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModel, AutoTokenizer, Conv1D

from waylore.engines.trajcogn.config import Hyperparameters
from waylore.errors import InputError
from waylore.language.pretrained import load_pretrained, weight_options

_MAX_PHRASE_TOKENS = 96
"""Names in some scripts take three tokens for each letter, and would overflow the context."""
_FINAL_NORMS = ("ln_f", "norm", "final_layer_norm", "final_layernorm")
_QKV_MODULES = ("c_attn", "qkv_proj", "query_key_value", "q_proj", "k_proj", "v_proj")
"""What the families of causal models call their query, key and value projections."""
_PACKED_ATTENTION = "waylore_packed"
_LLAMA_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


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
    """From a folder, or the Hugging Face cache or hub; on the CPU, in float32."""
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


class PackedLayout(NamedTuple):
    """How N packed tokens make up B prompts of at most L tokens."""

    grid: Tensor  # [B, L] the packed token at each position; arbitrary past a prompt's end
    home: Tensor  # [N] one position of each packed token, in the flattened grid
    read: Tensor  # [R] the distinct packed tokens whose hidden states are needed


class LoraEncoder(nn.Module):
    """The frozen language model, with LoRA on its query, key and value projections."""

    def __init__(self, params: Hyperparameters, backbone: Backbone) -> None:
        super().__init__()
        self.model, self.packed, self.dtype = backbone.copy_model(), False, torch.float32
        names = {path.rpartition(".")[2] for path, _ in self.model.named_modules()}
        qkv = [name for name in _QKV_MODULES if name in names]
        if not qkv or not self._is_causal():
            raise InputError(f"{params.backbone} is not a causal language model with attention.")
        if self.model.is_backend_compatible():
            padded = self._probe()
            self.model.set_attn_implementation(_PACKED_ATTENTION)
            self.packed = True
            # A family that also mixes tokens outside attention has to run on padded prompts.
            if not torch.allclose(self._probe(), padded, atol=1e-3, rtol=1e-3):
                self.model, self.packed = backbone.copy_model(), False
        lora = LoraConfig(
            r=params.lora_rank,
            lora_alpha=params.lora_alpha,
            target_modules=qkv,
            fan_in_fan_out=any(isinstance(part, Conv1D) for part in self.model.modules()),
        )
        inject_adapter_in_model(lora, self.model)
        # Nothing attends to the last block's output, so it is computed only where it is read.
        if self.packed and self.model.config.model_type == "gpt2":
            self.model.h[-1] = _PrunedGpt2Block(self.model.h[-1])
        elif self.packed and self.model.config.model_type in _LLAMA_FAMILIES:
            self.model.layers[-1] = _PrunedLlamaBlock(self.model.layers[-1])

    @property
    def words(self) -> Tensor:
        """The input embeddings [vocabulary, D]."""
        return self.model.get_input_embeddings().weight  # type: ignore[no-any-return]

    def forward(self, tokens: Tensor, layout: PackedLayout) -> Tensor:
        """Packed tokens [N, D] to the hidden states [R, D] of `layout.read`."""
        grid, home, read = layout
        with torch.autocast(tokens.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            if not self.packed:
                return self._run(tokens[grid]).flatten(0, 1)[home[read]].float()
            positions = home[None] % grid.shape[1]  # [1, N]
            hidden = self._run(tokens[None], position_ids=positions, layout=layout)  # [1, N, D]
            return hidden[0].index_select(0, read).float()

    def _run(self, tokens: Tensor, **inputs: object) -> Tensor:
        output = self.model(inputs_embeds=tokens, use_cache=False, **inputs)
        return output.last_hidden_state  # type: ignore[no-any-return]

    def _is_causal(self) -> bool:
        if self.model.config.is_encoder_decoder:
            return False
        first, second = self._run(self.words[torch.tensor([[11, 12], [11, 13]])])
        return torch.allclose(first[0], second[0], atol=1e-4)

    def _probe(self) -> Tensor:
        """The last hidden states of two short prompts that share their first token."""
        grid, home = torch.tensor([[0, 1, 2], [0, 3, 4]]), torch.tensor([0, 1, 2, 4, 5])
        return self.forward(self.words[11:16], PackedLayout(grid, home, torch.tensor([2, 4])))

    def merge_lora(self) -> None:
        for module in self.modules():
            if isinstance(module, LoraLayer):
                module.merge(safe_merge=True)  # into a copy, since the backbone is shared

    def cast_frozen(self, dtype: torch.dtype) -> None:
        """Store the frozen matrices in the precision that they will be multiplied in."""
        self.dtype = dtype
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | Conv1D) and "lora_" not in name:
                module.to(dtype)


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


AttentionInterface.register(_PACKED_ATTENTION, _packed_attention)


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
