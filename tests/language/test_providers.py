"""Each provider's own behaviour, on a loopback imitation made from its docs or source."""

import json
import threading
import time
from types import SimpleNamespace

import pytest

from tests.chat_server import ChatServer, Response, completion, error
from tests.language.asking import GOOD, Answer, ask_one, chat_with, question, questions
from waylore.language import ChatError, ChatSettings, Message, Request, endpoint
from waylore.language.chat import _ReplyCache
from waylore.language.cost import Prices
from waylore.language.messages import Completion

KEY = "made-up-0123456789"
TEXT = json.dumps(GOOD)

VLLM_WORDINGS = [
    "This model's maximum context length is 4096 tokens. However, you requested {total} tokens "
    "({prompt} in the messages, {cap} in the completion). Please reduce the length.",
    "'max_tokens' or 'max_completion_tokens' is too large: {cap}. This model's maximum context "
    "length is 4096 tokens and your request has {prompt} input tokens ({cap} > 4096 - {prompt}).",
    "This model's maximum context length is 4096 tokens. However, you requested {cap} output "
    "tokens and your prompt contains at least {bound} input tokens, for a total of at least 4097.",
]


def vllm(wording, prompt, thinks):
    def script(call):
        if (cap := call.body["max_tokens"]) + prompt > 4096:
            numbers = {"cap": cap, "prompt": prompt, "total": cap + prompt, "bound": 4097 - cap}
            return error(400, wording.format(**numbers))
        return GOOD if cap > thinks else completion(None, finish="length")

    return script


@pytest.mark.parametrize("wording", VLLM_WORDINGS)
def test_vllm_is_asked_for_no_more_than_its_context_has_room_for(wording):
    with ChatServer(vllm(wording, prompt=2000, thinks=1000)) as server:
        assert [reply.value for reply in chat_with(server).ask(questions(3))] == [
            Answer(**GOOD)
        ] * 3


@pytest.mark.parametrize(("prompt", "thinks"), [(2000, 3000), (4090, 0), (5000, 0)])
def test_a_reply_that_vllm_has_no_room_for_is_not_cached(prompt, thinks):
    with ChatServer(vllm(VLLM_WORDINGS[1], prompt, thinks)) as server:
        assert ask_one(chat_with(server), question()).failure.startswith("too long")
        server.script = lambda call: GOOD
        assert not ask_one(chat_with(server), question()).repaired


def test_a_reply_that_fills_llama_servers_context_is_neither_retried_nor_cached():
    full = completion('{"reasoning": "Once', finish="length", prompt_tokens=4096 - 5)
    with ChatServer([full, GOOD]) as server:
        assert ask_one(chat_with(server), question()).failure.startswith("too long")
        assert not ask_one(chat_with(server), question()).repaired


@pytest.mark.parametrize(("own", "limit"), [(True, 1200), (False, None)])
def test_free_text_is_bounded_on_ones_own_server(own, limit, monkeypatch):
    monkeypatch.setattr(endpoint, "is_self_hosted", lambda url: own)
    with ChatServer([GOOD]) as server:
        ask_one(chat_with(server), question())
    schema = server.calls[0].body["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["reasoning"].get("maxLength") == limit


UPSTREAM = {"code": 502, "message": "Provider returned error", "metadata": {"raw": "GPU fell over"}}


@pytest.mark.parametrize(
    "body",
    [
        {"error": UPSTREAM},
        {"error": UPSTREAM, "choices": [{"finish_reason": "error", "message": {"content": ""}}]},
        {"choices": [{"finish_reason": "error", "message": {"content": '{"r'}, "error": UPSTREAM}]},
    ],
)
def test_openrouters_failure_inside_a_200_is_retried_and_neither_cached_nor_paid_for(body):
    limits = {"max_cost_usd": 0.03, "input_price": 1000.0, "output_price": 1.0}  # for two at most
    with ChatServer([Response(body)] * endpoint.ATTEMPTS + [GOOD]) as server:
        chat = chat_with(server, **limits)
        failed = ask_one(chat, question())
        assert failed.failure == "server error: 502 Provider returned error GPU fell over"
        assert ask_one(chat, question()).value == Answer(**GOOD)


def test_an_empty_reply_is_not_kept_even_if_0_1_0_cached_it():
    with ChatServer(lambda call: completion("")) as server:
        _ReplyCache(server.url, "scripted").put(question(), Completion(""))
        assert ask_one(chat_with(server), question()).failure == "empty reply"
        repair = question().followed_by("(nothing)", server.calls[0].parts[-1]["text"])
        for request in (question(), repair):
            assert _ReplyCache(server.url, "scripted").get(request) is None
            _ReplyCache(server.url, "scripted").put(request, Completion(""))
        server.script = lambda call: GOOD
        assert ask_one(chat_with(server), question()).value == Answer(**GOOD)


@pytest.mark.parametrize(
    "refusal",
    [
        error(403, "Your input was flagged", metadata={"reasons": ["violence"]}),  # OpenRouter
        error(400, "The response was filtered.", code="content_filter"),  # Azure
        Response({"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),  # Gemini
    ],
)
def test_a_filtered_input_fails_alone(refusal):
    with ChatServer([refusal, GOOD]) as server:
        first, second = chat_with(server).ask(questions(2))
    assert first.failure.startswith("refused")
    assert first.failure.endswith(("['violence']", "content_filter", "PROHIBITED_CONTENT"))
    assert second.value == Answer(**GOOD)


def as_openai(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def test_openai_is_told_to_neither_store_nor_cache_prompts(monkeypatch):
    def older(call):
        unknown = error(400, "Not supported on this model.", param="prompt_cache_options")
        return unknown if "prompt_cache_options" in call.body else GOOD

    with ChatServer(older) as server:
        as_openai(server, monkeypatch)
        assert all(reply.value for reply in chat_with(server).ask(questions(3)))
    assert [call.body["store"] for call in server.calls] == [False] * 4
    assert server.calls[0].body["prompt_cache_options"] == {"mode": "explicit"}


@pytest.mark.parametrize(("turned_off", "usd"), [(True, "13.00"), (False, "16.25")])
def test_the_estimate_counts_cache_writes_that_cannot_be_turned_off(turned_off, usd, monkeypatch):
    monkeypatch.setattr("waylore.language.cost.list_prices", lambda *_: Prices(1e6, 0, 0.25e6))
    with ChatServer([]) as server:
        if turned_off:
            as_openai(server, monkeypatch)
        with pytest.raises(ChatError, match=usd):
            ask_one(chat_with(server), Request("", [Message("user", "Fifteen letters")]))


def gemini_quota(period, delay):
    details = [
        {"violations": [{"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel-FreeTier"}]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay},
    ]
    message = "You exceeded your current quota, please check your plan and billing details."
    return Response([{"error": {"code": 429, "message": message, "details": details}}], 429)


@pytest.mark.parametrize(
    "limit",
    [
        error(429, "Limit reached.", code="project_spend_limit_exceeded"),  # OpenAI
        error(429, "Limit reached.", code="organization_usage_limit_exceeded"),
        error(400, "You have reached your specified API usage limits."),  # Anthropic
        Response({"error": {"code": 402, "message": "Insufficient credits"}}),  # OpenRouter
        gemini_quota("Day", "20s"),
    ],
)
def test_a_spending_limit_stops_the_run_at_once(limit):
    with ChatServer([GOOD, limit]) as server, pytest.raises(ChatError, match="so far are cached"):
        list(chat_with(server, concurrency=1).ask(questions(50)))
    assert len(server.calls) == 2


@pytest.mark.parametrize(
    ("limit", "least_s"),
    [(gemini_quota("Minute", "37s"), 5 * 37), (Response({"error": "Slow down"}, 429), 60)],
)
def test_a_limit_for_each_minute_is_waited_out(limit, least_s, monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_BACKOFF_S", 0.5)
    waits = []
    stop = SimpleNamespace(is_set=lambda: False, wait=waits.append)
    with ChatServer([limit] * 5 + [GOOD]) as server:
        client = endpoint.ChatEndpoint(ChatSettings(), "scripted", server.url)
        assert client.complete(question(), stop).text == TEXT
    assert sum(waits) >= least_s


def test_ollama_is_sent_no_more_at_once_than_it_can_answer_in_time():
    one_at_a_time = threading.Lock()

    def ollama(call):
        with one_at_a_time:
            time.sleep(0.2)
        return GOOD

    with ChatServer(ollama) as server:
        assert all(reply.value for reply in chat_with(server, timeout_s=1.5).ask(questions(9)))
    assert server.most_at_once <= 3


def test_ollamas_short_context_stops_the_run_early_with_the_setting_to_change():
    asked = [question(number, "word " * 6000) for number in range(100)]
    cut = completion(TEXT, prompt_tokens=4096)
    with ChatServer(lambda call: cut) as server, pytest.raises(ChatError, match="OLLAMA_CONTEXT"):
        list(chat_with(server, concurrency=1).ask(asked))
    assert len(server.calls) == 8


def test_thinking_that_the_template_opened_is_given_more_tokens():
    def qwen3(call):
        thought = "Okay, the user asks about a trip. " * 70
        if call.body["max_tokens"] < 2000:
            return completion(thought, finish="length")
        return f'{thought} {{"reasoning": "Or", "minutes": 1}}</think>\n\n{TEXT}'

    with ChatServer(qwen3) as server:
        replies = list(chat_with(server).ask(questions(3)))
    assert [(reply.value, reply.repaired) for reply in replies] == [(Answer(**GOOD), False)] * 3
    assert len(server.calls) == 4


def test_a_model_that_only_repeats_itself_is_given_more_tokens_once():
    with ChatServer(lambda call: completion("And so on. " * 200, finish="length")) as server:
        assert not any(reply.value for reply in chat_with(server, concurrency=1).ask(questions(3)))
    assert sum(call.body["max_tokens"] > 8000 for call in server.calls) == 1


@pytest.mark.parametrize(
    ("path", "header", "value"),
    [
        ("/openai/deployments/d/chat/completions?api-version=2025-01-01-preview", "api-key", KEY),
        ("/openai/v1/chat/completions", "authorization", f"Bearer {KEY}"),
    ],
)
def test_azures_addresses_work_as_its_portal_shows_them(path, header, value, monkeypatch):
    monkeypatch.setenv("WAYLORE_API_KEY", KEY)
    with ChatServer([GOOD], route=path) as server:
        chat = chat_with(server, base_url=server.url.removesuffix("/v1") + path)
        assert ask_one(chat, question()).value == Answer(**GOOD)
    keys = {name: text for name, text in server.calls[0].headers.items() if KEY in text}
    assert keys == {header: value}


@pytest.mark.parametrize(
    "objection",
    [
        error(400, "This response_format type is unavailable now"),
        Response({"error": "invalid JSON schema in format"}, 500),
        error(400, "Request contains an invalid argument."),
    ],
)
def test_a_server_without_structured_output_is_asked_for_it_once(objection):
    with ChatServer(lambda call: objection if "response_format" in call.body else GOOD) as server:
        assert all(reply.value for reply in chat_with(server).ask(questions(4)))
    assert len(server.calls) == 1 + 4


def test_one_bad_request_does_not_turn_structured_output_off():
    with ChatServer(lambda call: error(400) if call.text == "Trip 0." else GOOD) as server:
        first, second = chat_with(server).ask(questions(2))
    assert first.failure.startswith("rejected")
    assert second.value
    assert "response_format" in server.calls[-1].body
