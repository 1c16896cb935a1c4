"""TrajCogn as a tutorial would run it: transformers and peft, float32, padded, with the full head.

It borrows a fitted model's embedder, task token, head and LoRA, so the two give the same answers.
Dropout is off here too, which is in this recipe's favour.
"""

import copy

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from waylore.engines.trajcogn.network import NetworkOutput
from waylore.engines.trajcogn.prompts import HEADS, PASSES_THROUGH, QUESTION

BATCH = 16


class Plain(torch.nn.Module):
    """Takes the place of a `paper` model's network, for the rows set in `rows`."""

    def __init__(self, model, examples):
        super().__init__()
        params, network = model.params, model.network
        lora = LoraConfig(
            r=params.lora_rank,
            lora_alpha=params.lora_alpha,
            target_modules=["c_attn"],
            fan_in_fan_out=True,
        )
        language = AutoModelForCausalLM.from_pretrained(params.backbone, dtype=torch.float32)
        self.language = get_peft_model(language, lora).eval()
        for name, weight in language.transformer.named_parameters():
            if "lora_" in name:
                weight.detach().copy_(model.weights[f"encoder.model.{name}"])
        self.embedder, self.head, self.task_token = copy.deepcopy(
            (network.embedder, network.head, network.task_token)
        )
        self.tokenizer, self.suffix = model.backbone.tokenizer, model.suffix
        self.examples, self.prompts, self.rows = examples, model.prompts(examples), np.arange(0)
        self.tokens = 0

    def batch(self, rows):
        self.rows = rows
        return self.prompts.batch(rows, [QUESTION])

    def _words(self, text):
        ids = torch.tensor(self.tokenizer(text)["input_ids"])
        return self.language.get_input_embeddings()(ids)

    def forward(self, batch):
        examples, prompts = self.examples, []
        points = self.embedder(batch.points).split(examples.points.counts[self.rows].tolist())
        for row, trajectory in zip(self.rows.tolist(), points, strict=True):
            text = HEADS[examples.week_hour[row]] + examples.origin[row] + examples.destination[row]
            opening, suffix = self._words(text + PASSES_THROUGH), self._words(self.suffix)
            prompts.append(torch.cat([opening, trajectory, suffix, self.task_token[None]]))
        lengths, padded = torch.tensor([len(p) for p in prompts]), pad_sequence(prompts, True)
        self.tokens += padded.shape[0] * padded.shape[1]
        mask = torch.arange(padded.shape[1]) < lengths[:, None]
        output = self.language(inputs_embeds=padded, attention_mask=mask, output_hidden_states=True)
        hidden = output.hidden_states[-1][torch.arange(len(lengths)), lengths - 1]
        return NetworkOutput(hidden, batch.features[:, :0])
