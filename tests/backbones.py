"""A narrow backbone, for tests that do not depend on the pretrained weights."""

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2Model

from waylore.engines.trajcogn.config import Hyperparameters


def narrow_backbone(folder):
    torch.manual_seed(0)
    GPT2Model(GPT2Config(n_embd=32, n_layer=2, n_head=2)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(Hyperparameters.backbone).save_pretrained(folder)
    return folder
