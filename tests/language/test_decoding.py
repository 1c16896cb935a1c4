from dataclasses import replace
from typing import Literal

import pytest
from pydantic import BaseModel, create_model

from tests.language.asking import ask_one, choose, picture, question
from tests.real_server import SMOLVLM, serving
from waylore.language import Chat, ChatError, ChatSettings, Message, Request

torch = pytest.importorskip("torch")

CAPITALS = [f"Answer with a name. What is the capital of {c}?" for c in ("France", "modern Italy")]
CITIES = ["Rome", "Paris", "New York City"]


class Sight(BaseModel):
    reasoning: str
    colour: Literal["red", "green", "blue"]


def looking(colour, **more):
    content = [picture(colour), "What colour is this picture?"]
    return Request(colour, [Message("user", content)], **more)


def reference_probabilities(chat, prompt):
    """The options' probabilities from one whole pass each, with no cache, batch or padding."""
    llm, totals = chat._model._llm, []
    request = Request("", [Message("user", prompt)], options=CITIES)
    ids, model = llm._inputs(request, 0)["input_ids"], llm._model
    ends = [*llm._eos_ids, llm._tokenizer.convert_tokens_to_ids(".")]
    for option in llm._option_tokens(request):
        with torch.inference_mode():
            if model.config.is_encoder_decoder:
                logits = model(ids, decoder_input_ids=torch.tensor([[0, *option]])).logits
            else:
                logits = model(torch.cat([ids, torch.tensor([option])], 1)).logits
        logs = logits[0, -len(option) - 1 :].log_softmax(1)
        totals.append(logs[range(len(option)), option].sum() + logs[-1, ends].logsumexp(0))
    return torch.stack(totals).softmax(0).tolist()


@pytest.mark.parametrize("name", ["google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_text_model_chooses_by_likelihood(name):
    chat = Chat(ChatSettings(name))
    paris, too_long, rome = choose(chat, [CAPITALS[0], "word " * 9000, CAPITALS[1]], CITIES)
    assert (paris.value, rome.value) == ("Paris", "Rome")
    assert too_long.failure.startswith("too long")
    assert paris.probabilities == pytest.approx(
        reference_probabilities(chat, CAPITALS[0]), rel=0.01
    )
    with pytest.raises(ChatError, match="cannot see pictures"):
        ask_one(chat, looking("red"))

    again = Chat(ChatSettings(name))
    assert choose(again, CAPITALS[1:], CITIES) == [replace(rome, id="0", cached=True)]
    assert "_llm" not in vars(again._model)


def test_t5_writes_text_and_says_what_it_cannot_do():
    chat = Chat(ChatSettings("google/flan-t5-small"))
    asked = Request("", [Message("user", "Translate to German: Thank you")], max_tokens=8)
    assert "dank" in ask_one(chat, asked).value.lower()
    with pytest.raises(ChatError, match="cannot write JSON"):
        ask_one(chat, question())
    with pytest.raises(ChatError, match="cannot tell the options apart"):
        choose(chat, ["Which?"], ["主干路", "支路"])


def test_a_vision_model_in_process_gives_its_own_answer_as_valid_json():
    chat = Chat(ChatSettings(SMOLVLM))
    replies = list(chat.ask([looking(c, schema=Sight, max_tokens=28) for c in ("green", "blue")]))
    assert [reply.value.colour for reply in replies] == ["green", "blue"]
    assert {(reply.repaired, reply.cost_usd) for reply in replies} == {(False, 0)}


def test_a_number_is_ended_before_it_uses_up_the_reply():
    from llguidance.hf import from_tokenizer
    from transformers import AutoTokenizer

    from waylore.language.decoding import JsonLogitsProcessor

    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM)
    ends, form = [tokenizer.eos_token_id], create_model("Odds", p=float).model_json_schema()
    processor = JsonLogitsProcessor(
        from_tokenizer(tokenizer, len(tokenizer), eos_token=ends), form, ends, 30
    )
    scores, tokens = torch.zeros(1, len(tokenizer)), [0]
    scores[0, tokenizer.convert_tokens_to_ids(["}", "0", "."])] = torch.tensor([1.0, 2, 3])
    while tokens[-1] not in ends and len(tokens) < 30:
        tokens.append(int(processor(torch.tensor([tokens]), scores).argmax()))
    assert tokenizer.decode(tokens[1:-1]) == '{"p": 0.000000}'


def test_a_vision_model_behind_a_real_server():
    pytest.importorskip("fastapi")
    with serving() as settings:
        reply = ask_one(Chat(settings), looking("blue", max_tokens=10))
        with pytest.raises(ChatError, match="`llm=`"):
            ask_one(Chat(replace(settings, llm="another")), question())
    assert "blue" in reply.value.lower()
    assert 64 < reply.prompt_tokens < 200
