import logging
import traceback

import pytest

from tests.chat_server import ChatServer, Response, completion, error, hang
from tests.language.asking import (
    GOOD,
    Answer,
    ask_one,
    chat_with,
    choose,
    picture,
    question,
    questions,
)
from waylore.language import ChatError, Message, Request
from waylore.language.endpoint import ATTEMPTS

KEY = "sk-made-up-0123456789"


def test_the_body_is_minimal_and_keeps_pictures_in_their_place():
    with ChatServer([GOOD]) as server:
        reply = ask_one(chat_with(server), question(1, picture(), "Then this."))
    [call] = server.calls
    assert set(call.body) == {"model", "messages", "max_tokens", "temperature", "response_format"}
    assert [part["type"] for part in call.parts] == ["text", "image_url", "text"]
    assert call.pictures[0].startswith("data:image/jpeg;base64,")
    assert reply.value == Answer(**GOOD)
    assert (reply.prompt_tokens, reply.cost_usd) == (814, None)
    assert reply.latency_s > 0


def test_fields_that_a_400_names_are_changed_once_for_the_run():
    def reasoner(call):
        if "max_tokens" in call.body:
            return error(400, "Unsupported parameter. Use another.", param="max_tokens")
        if "temperature" in call.body:
            return Response([{"error": {"message": 'Unknown name "temperature"'}}], 400)
        if call.body["messages"][0]["role"] == "system":
            return error(400, "'messages[0].role' does not support 'system' with this model.")
        return GOOD

    turns = ([Message("system", "Be brief."), Message("user", f"Trip {n}.")] for n in range(3))
    with ChatServer(reasoner) as server:
        replies = list(
            chat_with(server, concurrency=1).ask([Request("", t, Answer) for t in turns])
        )
    assert [reply.failure for reply in replies] == [None] * 3
    assert len(server.calls) == 3 + 3
    assert server.calls[-1].text == "Be brief.\nTrip 2."
    assert server.calls[-1].body["max_completion_tokens"] > 4000


@pytest.mark.parametrize("exhausted", [None, '{"reas', "<think>" + "Hmm. " * 400])
def test_a_model_whose_reasoning_uses_up_the_cap_gets_a_higher_one(exhausted):
    def thinker(call):
        return GOOD if call.body["max_tokens"] > 2000 else completion(exhausted, finish="length")

    with ChatServer(thinker) as server:
        first, second = chat_with(server, concurrency=1).ask(questions(2))
    assert first.value == second.value == Answer(**GOOD)
    assert len(server.calls) == 3
    assert first.prompt_tokens == 2 * second.prompt_tokens


@pytest.mark.parametrize(
    ("response", "advice"),
    [
        (error(429, "You exceeded your quota.", code="insufficient_quota"), "no credit"),
        (error(401, "Incorrect API key provided."), "WAYLORE_API_KEY"),
        (Response([{"error": {"message": "API key not valid."}}], 400), "WAYLORE_API_KEY"),
        (error(404, "model 'scripted' not found"), "`llm=`"),
        (error(500, "image input is not supported - you may need the mmproj"), "cannot see"),
        (error(400, "image_url is only supported by certain models."), "cannot see"),
    ],
)
def test_a_fatal_error_stops_the_run_at_once(response, advice):
    with ChatServer(lambda call: response) as server, pytest.raises(ChatError, match=advice):
        list(chat_with(server, concurrency=2).ask(questions(50)))
    assert len(server.calls) <= 2


def test_transient_errors_are_retried():
    faults = [error(429), error(503), hang(), Response(b"<html>")]
    with ChatServer([*faults, GOOD, GOOD]) as server:  # a busy machine may miss the first
        assert ask_one(chat_with(server, timeout_s=1), question()).value == Answer(**GOOD)


def test_a_persistent_error_is_counted_and_not_cached():
    with ChatServer([error(500)] * ATTEMPTS + [GOOD]) as server:
        chat = chat_with(server)
        failed = ask_one(chat, question())
        assert failed.value is None
        assert failed.failure.startswith("server error: 500")
        assert ask_one(chat, question()).value == Answer(**GOOD)


def test_a_rejected_request_fails_alone():
    with ChatServer([error(400, "exceeds the available context size"), GOOD]) as server:
        first, second = chat_with(server, concurrency=1).ask(questions(2))
    assert first.failure.startswith("too long")
    assert second.failure is None


def test_an_unreachable_server_stops_the_run():
    with ChatServer([]) as server:
        pass
    with pytest.raises(ChatError, match="cannot be reached"):
        list(chat_with(server).ask(questions(100)))


def test_a_refusal_is_a_failure_and_is_not_asked_again():
    with ChatServer([completion(None, refusal="I cannot\x1b\nhelp.")]) as server:
        assert ask_one(chat_with(server), question()).failure == "refused: I cannot help."
    assert len(server.calls) == 1


def test_a_bad_reply_is_repaired_once_with_its_error_and_both_are_cached():
    wrong = GOOD | {"minutes": -1}
    with ChatServer([wrong, GOOD, completion(None), "No idea."]) as server:
        for cached in (False, True):
            repaired, lost = chat_with(server, concurrency=1).ask(questions(2))
            assert (repaired.value, repaired.repaired) == (Answer(**GOOD), True)
            assert (lost.value, lost.failure) == (None, "invalid reply: it holds no JSON object")
            assert repaired.cached == lost.cached == cached
    assert len(server.calls) == 4
    assert "minutes: Input should be greater than 0" in server.calls[1].text


def test_prose_is_repaired_without_a_schema_for_a_small_model_to_copy():
    with ChatServer(["It takes 7 minutes.", GOOD]) as server:
        assert ask_one(chat_with(server), question()).repaired
    assert server.calls[1].text.endswith('JSON, with the keys "reasoning" and "minutes".')


def test_a_comma_after_the_last_field_needs_no_repair():
    with ChatServer(['{\n  "reasoning": "a,}",\n  "minutes": "7",\n}']) as server:
        assert ask_one(chat_with(server), question()).value == Answer(reasoning="a,}", minutes=7)


def test_an_endpoint_chooses_by_a_checked_reply():
    with ChatServer(["**local**.", "Not Local", "Not Local"]) as server:
        replies = choose(
            chat_with(server, concurrency=1), ["A lane?", "A pier?"], ["Local", "Main"]
        )
    assert [reply.value for reply in replies] == ["Local", None]
    assert '["Local", "Main"]' in server.calls[0].text


@pytest.mark.parametrize(
    ("picture_tokens", "context", "cut"),
    [(768, 4096, True), (768, 7400, True), (256, 2048, True)]
    + [(tokens, None, False) for tokens in (0, 64, 256, 768, 2500)],
)
def test_dropped_pictures_are_noticed_and_cheap_ones_are_not_mistaken(picture_tokens, context, cut):
    asked = [question(n, "a " * 1300, *[picture()] * 8) for n in range(3)]
    with ChatServer(lambda call: GOOD, picture_tokens, context) as server:
        replies = list(chat_with(server).ask(asked))
        assert [(reply.failure or "").startswith("prompt cut") for reply in replies] == [cut] * 3
        assert len(server.probes) <= 2
        server.context = None
        assert ask_one(chat_with(server), asked[0]).value == Answer(**GOOD)


@pytest.mark.parametrize(("counted", "cut"), [(2048, True), (3000, False), (0, False)])
def test_a_truncated_prompt_is_detected(counted, cut):
    with ChatServer([completion("Yes.", prompt_tokens=counted)]) as server:
        reply = ask_one(chat_with(server), Request("", [Message("user", "word " * 3000)]))
    assert (reply.value is None) == cut


def test_an_openai_account_is_not_shown_to_another_server(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Token: {KEY}")
    with ChatServer([GOOD]) as server:
        ask_one(chat_with(server), question())
    assert KEY not in str(server.calls[0].headers)
    assert "authorization" not in server.calls[0].headers


def test_a_key_that_the_server_repeats_reaches_no_message_or_file(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("WAYLORE_API_KEY", f"{KEY}\n")
    caplog.set_level(logging.INFO)
    script = [GOOD | {"reasoning": KEY}, error(400, KEY), error(401, f"{KEY}, or sk-m****6789")]
    with ChatServer(script) as server, pytest.raises(ChatError) as raised:
        list(chat_with(server, concurrency=1, corpus=tmp_path / "corpus.jsonl").ask(questions(3)))
    assert server.calls[0].headers["authorization"] == f"Bearer {KEY}"
    files = [
        p.read_text("latin-1") for p in tmp_path.rglob("*") if p.suffix in (".jsonl", ".reply")
    ]
    assert len(files) == 2
    assert "sk-m" not in "".join([*files, caplog.text, *traceback.format_exception(raised.value)])


def test_requests_follow_no_redirect_and_no_proxy(monkeypatch):
    with ChatServer([GOOD]) as other:
        monkeypatch.setenv("HTTP_PROXY", other.url.removesuffix("/v1"))
        moved = Response(b"", 307, {"location": f"{other.url}/chat/completions"})
        with ChatServer([moved]) as server, pytest.raises(ChatError, match="307"):
            ask_one(chat_with(server), question())
    assert (len(server.calls), len(other.calls)) == (1, 0)
