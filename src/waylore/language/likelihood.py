"""How likely a model is to give each option as its whole reply. A prompt is read only once."""

import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_ROWS = 8
"""Options scored at once; each holds a copy of the prompt's keys and values."""

Prompt = dict[str, Any]
Options = list[list[int]]


def seq2seq_scores(
    model: Any, prompts: list[Prompt], options: list[Options], ends: list[int]
) -> list[Tensor]:
    """Log probabilities of each prompt's options. The prompts are encoded as one batch."""
    ids, mask = (
        pad_sequence([prompt[name][0] for prompt in prompts], batch_first=True)
        for name in ("input_ids", "attention_mask")
    )
    encoded = model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
    start = ids.new_full((1, 1), model.generation_config.decoder_start_token_id)
    scores = []
    for states, length, choices in zip(encoded, mask.sum(1), options, strict=True):
        states = states[None, :length]  # (1, prompt, width)
        first = model(encoder_outputs=(states,), decoder_input_ids=start, use_cache=True)
        groups = []
        for tokens, lengths, cache in _groups(first, choices):
            rest = model(
                encoder_outputs=(states.expand(len(tokens), -1, -1),),
                decoder_input_ids=tokens,
                cache=cache,
            )
            groups.append(_totals(first.logits, rest.logits, tokens, lengths, ends))
        scores.append(torch.cat(groups))
    return scores


def causal_scores(
    model: Any, prompts: list[Prompt], options: list[Options], ends: list[int]
) -> list[Tensor]:
    """Log probabilities of each prompt's options. An opening common to all is read once."""
    shared, opening = 0, None
    if len(prompts) > 1 and not any("pixel_values" in prompt for prompt in prompts):
        shared = len(os.path.commonprefix([p["input_ids"][0, :-1].tolist() for p in prompts]))  # noqa: RUF071
    if shared:
        ids = prompts[0]["input_ids"][:, :shared]
        opening = model(input_ids=ids, use_cache=True, logits_to_keep=1).cache
    scores = []
    for prompt, choices in zip(prompts, options, strict=True):
        if shared:
            prompt = {
                "input_ids": prompt["input_ids"][:, shared:],
                "cache": copy.deepcopy(opening),
            }
        first = model(**prompt, use_cache=True, logits_to_keep=1)
        groups = []
        for tokens, lengths, cache in _groups(first, choices):
            rest = model(input_ids=tokens, cache=cache)
            groups.append(_totals(first.logits, rest.logits, tokens, lengths, ends))
        scores.append(torch.cat(groups))
    return scores


def _groups(first: Any, options: Options) -> Iterator[tuple[Tensor, Tensor, Any]]:
    """A few options at a time: their padded tokens, their lengths, and the prompt's cache."""
    for start in range(0, len(options), _ROWS):
        rows = [torch.tensor(o, device=first.logits.device) for o in options[start : start + _ROWS]]
        tokens = pad_sequence(rows, batch_first=True)
        cache = copy.deepcopy(first.cache)
        cache.reorder_cache(tokens.new_zeros(len(rows)))
        yield tokens, tokens.new_tensor([len(row) for row in rows]), cache


def _totals(
    first: Tensor, rest: Tensor, tokens: Tensor, lengths: Tensor, ends: list[int]
) -> Tensor:
    """The reply must also end there, or "Collector" would always beat "Collector Road"."""
    rows, width = tokens.shape
    logits = torch.cat([first[:, -1:].expand(rows, -1, -1), rest], 1)
    logs = logits.float().log_softmax(2)  # (rows, width + 1, vocabulary)
    said = logs[:, :-1].gather(2, tokens[..., None])[..., 0]  # (rows, width)
    inside = torch.arange(width, device=tokens.device) < lengths[:, None]
    ending = logs[torch.arange(rows), lengths][:, ends].logsumexp(1)
    return said.where(inside, 0).sum(1) + ending
