"""The language model's own promises, with real pretrained weights."""

import shutil
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import waylore as wl
from waylore.engines.trajcogn.backbone import load_backbone
from waylore.engines.trajcogn.network import Batch, Config, TrajCogn
from waylore.engines.trajcogn.prompt import TRAVEL_TIME_SUFFIX
from waylore.engines.trajcogn.training import Job, Training
from waylore.storage import cache_folder

SMOL = Config("HuggingFaceTB/SmolLM2-135M-Instruct")
TARGETS = torch.tensor([1.0, -1.0])


def build(config=Config()):  # noqa: B008
    torch.manual_seed(0)
    network = TrajCogn(config, load_backbone(config, TRAVEL_TIME_SUFFIX), 5, 3, 1)
    hours = torch.tensor([9, 130])  # 9 and 10 o'clock, which take SmolLM2 one token and two
    starts = torch.arange(8).clamp(max=4)
    return network, Batch(hours, torch.randn(2, 4, 3), torch.arange(5), torch.ones(5), starts)


@pytest.fixture(scope="module")
def few(simulation, helsinki):
    return wl.match(simulation.trips.take(np.arange(80)), helsinki)


@pytest.mark.parametrize("config", [Config(), SMOL], ids=["GPT-2", "SmolLM2"])
@torch.no_grad()
def test_the_shortcuts_give_what_the_whole_prompt_gives(config):
    (network, batch), plain = build(config), load_backbone(config, TRAVEL_TIME_SUFFIX)
    network.head = network.output = torch.nn.Identity()
    setattr(plain.model, plain.final_norm, getattr(network.backbone, plain.final_norm))
    for hour, route, found in zip(
        batch.week_hour, network.embedder(batch), network(batch), strict=True
    ):
        head = plain.model.get_input_embeddings()(torch.tensor(plain.words.heads[hour]))
        prompt = torch.cat([head, route, torch.stack([network.suffix, network.task_token])])
        expected = plain.model(inputs_embeds=prompt[None]).last_hidden_state[0, -1]
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_it_overfits_by_lora_and_the_task_token_while_the_backbone_stays_frozen():
    network, batch = build()
    before = {name: weight.clone() for name, weight in network.named_parameters()}

    def loss(_=None):
        return (network(batch)[:, 0] - TARGETS).square().mean()

    job = Job(list(network.trained().values()), 2, loss, lambda: loss().item())
    Training(job, 0).run(0, 60, lambda _: None)
    assert loss() < 0.01
    for name, weight in network.named_parameters():
        frozen = name.startswith("backbone.") and "lora_" not in name
        assert torch.equal(weight, before[name]) == frozen, name
    assert {"task_token", "backbone.h.0.attn.c_attn.lora_B.default.weight"} <= set(before)

    unmerged = network(batch)
    network.merge()
    torch.testing.assert_close(network(batch), unmerged, atol=1e-4, rtol=0)


def test_the_recorded_steps_repeat_a_run_that_the_clock_stopped(monkeypatch):
    def run(deadline, steps):
        weight, target = torch.nn.Parameter(torch.zeros(1)), torch.arange(500.0)
        job = Job(
            [weight],
            500,
            lambda rows: (weight - target[rows]).square().mean(),
            lambda: -weight.item(),
        )
        training = Training(job, 3)
        training.run(deadline, steps, lambda _: None)
        return training.step, weight.item()

    monkeypatch.setattr(time, "monotonic", iter(range(10**6)).__next__)
    steps, weight = run(50, None)
    assert 20 < steps < 50
    assert run(0, steps) == (steps, weight)


def test_an_interrupted_fit_resumes_and_ends_as_if_it_had_not_been(few, monkeypatch):
    def fit():
        return wl.fit("travel-time", few, engine="trajcogn", steps=24)

    def learn(training, rows):
        seen.append(training.step)
        if seen == list(range(23)):
            raise KeyboardInterrupt
        real(training, rows)

    whole, real, seen = fit(), Training._learn, []
    monkeypatch.setattr(Training, "_learn", learn)
    with pytest.raises(KeyboardInterrupt):
        fit()
    assert fit().predict(few).equals(whole.predict(few))
    assert seen[23:] == [20, 21, 22, 23]
    assert not list((cache_folder() / "training").iterdir())


def test_a_backbone_in_a_folder_is_found_again_and_must_not_change(few, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load_backbone(SMOL, TRAVEL_TIME_SUFFIX).model.save_pretrained("smol")
    AutoTokenizer.from_pretrained(SMOL.backbone).save_pretrained("smol")
    model = wl.fit("travel-time", few, engine="trajcogn", steps=2, backbone="smol")
    model.save("eta")
    monkeypatch.chdir(tmp_path.parent)
    assert wl.load(tmp_path / "eta").predict(few).equals(model.predict(few))

    weights = load_file(tmp_path / "smol" / "model.safetensors")
    save_file({name: 2 * weight for name, weight in weights.items()}, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "smol" / "model.safetensors")
    with pytest.raises(wl.ModelError, match="other weights"):
        wl.load(tmp_path / "eta")
    shutil.rmtree(tmp_path / "smol")
    with pytest.raises(wl.InputError, match="No language model in"):
        wl.load(tmp_path / "eta")
