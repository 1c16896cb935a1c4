"""A narrow backbone, for what does not rest on the pretrained weights."""

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2Model

from waylore.engines.trajcogn.presets import Config


def narrow_backbone(folder):
    torch.manual_seed(0)
    GPT2Model(GPT2Config(n_embd=32, n_layer=2, n_head=2)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(Config.backbone).save_pretrained(folder)
    return folder
