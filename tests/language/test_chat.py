import json
import logging
import os
import random
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.chat_server import ChatServer, completion, error, hang
from tests.language.asking import GOOD, Answer, ask_one, chat_with, picture, question, questions
from waylore.engines.chat import ChatConfig
from waylore.language import Chat, ChatError, ChatSettings, Message, Picture, Request
from waylore.language.chat import _ReplyCache

SLOW = completion(json.dumps(GOOD), delay_s=0.05)
PRICED = {"input_price": 1000.0, "output_price": 1.0}

RUN = """
import json, signal, sys
from tests.language.asking import ask_one, questions
from waylore.language import Chat, ChatSettings, endpoint
signal.signal(signal.SIGINT, signal.default_int_handler)
endpoint.FIRST_BACKOFF_S = 0.001
chat = Chat(ChatSettings("scripted", sys.argv[1], timeout_s=float(sys.argv[3])))
replies = chat.ask(questions(int(sys.argv[2])))
print(json.dumps([[r.id, r.value and r.value.minutes, r.failure] for r in replies]))
"""


def started(server, count, timeout_s):
    command = [sys.executable, "-c", RUN, server.url, str(count), str(timeout_s)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)


def number_of(call):
    return int(re.match(r"Trip (\d+)", call.text)[1])


def test_a_thousand_requests_survive_faults_and_a_kill():
    half_way, answers = threading.Event(), Counter()

    def unreliable(call):
        number, repairing = number_of(call), len(call.body["messages"]) > 1
        if number == 500:
            half_way.set()
        luck = random.Random(f"{number} {repairing} {call.attempt}").random()
        if number % 250 == 7 or luck < 0.1:
            return error(500)
        if luck < 0.2:
            return error(429)
        if luck < 0.207:
            return hang()
        answers[number, repairing] += 1
        if number % 100 == 3 or (number % 10 == 3 and not repairing):
            return '{"minutes": '
        return GOOD | {"minutes": number + 1}

    with ChatServer(unreliable) as server:
        with started(server, 1000, 3) as first:
            reached = half_way.wait(120)
            first.kill()
        with started(server, 1000, 3) as second:
            rows = json.loads(second.communicate()[0])
    assert reached
    assert [row[0] for row in rows] == [str(number) for number in range(1000)]
    assert all(minutes == (None if failure else int(id_) + 1) for id_, minutes, failure in rows)
    failures = Counter(row[2].partition(":")[0] for row in rows if row[2])
    assert failures == {"invalid reply": 10, "server error": 4}
    twice = answers.total() - len(answers)
    print(f"{len(server.calls)} calls; {twice} answered twice; failures: {dict(failures)}")
    assert twice <= 8  # the concurrency: those in flight at the kill


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
def test_ctrl_c_waits_for_no_server_and_keeps_what_arrived():
    stuck = threading.Event()

    def stalling(call):
        if number_of(call) == 17:  # the eighth to hang, so the first ten have been dealt with
            stuck.set()
        return hang(600) if number_of(call) >= 10 and call.attempt == 1 else GOOD

    with ChatServer(stalling) as server:
        with started(server, 18, 600) as run:
            try:
                assert stuck.wait(60)
                run.send_signal(signal.SIGINT)
                assert run.wait(30) != 0
            finally:
                run.kill()
        assert all(reply.cached for reply in chat_with(server).ask(questions(10)))


def test_requests_are_consumed_lazily():
    ahead = []

    def stream():
        for number in range(40):
            ahead.append(number - len(server.calls))
            yield question(number)

    with ChatServer(lambda call: SLOW) as server:
        replies = list(chat_with(server, concurrency=4).ask(stream(), total=40))
    assert [reply.id for reply in replies] == [str(number) for number in range(40)]
    assert 1 < server.most_at_once <= 4
    assert max(ahead) < 16
    assert max(ahead[20:]) <= 4


def test_the_same_request_is_paid_for_once_within_a_run_and_across_two_at_once():
    asked = [replace(question(number % 5), id=str(number)) for number in range(20)]
    with ChatServer(lambda call: SLOW) as server, ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: list(chat_with(server).ask(asked)), range(2)))
    assert len(server.calls) == 5
    assert [reply.id for reply in runs[0] if reply.value] == [request.id for request in asked]
    assert sum(not reply.cached for run in runs for reply in run) == 5


def test_the_cache_tells_pictures_models_and_servers_apart():
    red, blue = question(0, picture("red")), question(0, picture("blue"))
    with ChatServer(lambda call: GOOD) as server, ChatServer(lambda call: GOOD) as other:
        asked = [(server, "a", red), (server, "a", blue), (server, "b", red), (other, "a", red)]
        cached = [ask_one(chat_with(s, llm=llm), request).cached for s, llm, request in asked * 2]
    assert cached == [False] * 4 + [True] * 4


@pytest.mark.parametrize("damage", [b"", b'{"text": "{', b"\xff\x00", b"[]", b'{"text": 3}'])
def test_a_damaged_entry_is_asked_for_again(tmp_path, damage):
    with ChatServer(lambda call: GOOD) as server:
        list(chat_with(server).ask(questions(3)))
        next(tmp_path.rglob("*.reply")).write_bytes(damage)
        for _ in range(2):
            assert [r.value for r in chat_with(server).ask(questions(3))] == [Answer(**GOOD)] * 3
    assert len(server.calls) == 4


def test_raising_max_tokens_pays_again_only_for_what_was_cut_short():
    def wordy(call):
        exhausted = number_of(call) == 0 and call.body["max_tokens"] < 100
        return completion('{"reas', finish="length") if exhausted else GOOD

    with ChatServer(wordy) as server:
        for cap, failed in ((50, 1), (50, 1), (500, 0)):
            replies = chat_with(server, max_tokens=cap).ask(questions(5))
            assert sum(reply.value is None for reply in replies) == failed
    assert len(server.calls) == 5 + 1 + 1


def test_max_cost_needs_a_price():
    with ChatServer([]) as server, pytest.raises(ChatError, match="`input_price=`"):
        ask_one(chat_with(server, max_cost_usd=1), question())


def test_a_run_estimated_over_max_cost_sends_nothing():
    with ChatServer([]) as server, pytest.raises(ChatError, match="About 100 request"):
        list(chat_with(server, max_cost_usd=0.5, **PRICED).ask(questions(100)))
    assert not server.calls


def test_a_paid_run_over_five_dollars_needs_max_cost():
    prices = {"input_price": 0.0, "output_price": 1000.0}  # $0.30 a request, by the estimate
    with ChatServer(lambda call: GOOD) as server:
        with pytest.raises(ChatError, match=r"\$6.00.*`max_cost=` is \$5.00 by default"):
            list(chat_with(server, **prices).ask(questions(20)))
        assert not server.calls
        assert all(r.value for r in chat_with(server, max_cost_usd=6, **prices).ask(questions(20)))
        assert all(r.cached for r in chat_with(server, **prices).ask(questions(20)))


def test_the_default_limit_holds_when_the_estimate_was_too_low():
    expensive = completion(json.dumps(GOOD), prompt_tokens=1500)  # $1.50
    with ChatServer(lambda call: expensive) as server, pytest.raises(ChatError, match=r"at \$4.50"):
        list(chat_with(server, **PRICED).ask(questions(20)))


def test_a_hosted_model_of_unknown_price_has_the_default_limit_and_ones_own_has_none(monkeypatch):
    monkeypatch.setenv("WAYLORE_API_KEY", "made-up")
    with ChatServer(lambda call: GOOD) as server:
        assert next(chat_with(server).ask(questions(1), total=100_000)).value
        monkeypatch.setattr("waylore.language.endpoint.is_self_hosted", lambda url: False)
        with pytest.raises(ChatError, match="`input_price=`"):
            next(chat_with(server).ask([question(1)], total=100_000))


def test_several_models_share_the_default_limit():
    variants = ChatConfig(llm=("a/a", "b/b")).variants().values()
    assert [one.backend.settings.default_max_cost_usd for one in variants] == [2.5, 2.5]


def test_max_cost_holds_when_prompts_cost_far_more_than_estimated_and_a_rerun_goes_on():
    expensive = completion(json.dumps(GOOD), prompt_tokens=300, delay_s=0.01)  # $0.30
    with ChatServer(lambda call: expensive) as server:
        with pytest.raises(ChatError, match=r"Stopped at \$0.90"):
            list(chat_with(server, max_cost_usd=1, **PRICED).ask(questions(5)))
        assert len(server.calls) == 3
        replies = list(chat_with(server, max_cost_usd=1, **PRICED).ask(questions(5)))
    assert (len(server.calls), sum(reply.cached for reply in replies)) == (5, 3)
    assert sum(reply.cost_usd for reply in replies) == pytest.approx(1.5, abs=0.001)


def test_a_request_that_timed_out_counts_against_max_cost():
    with ChatServer(lambda call: hang()) as server, pytest.raises(ChatError, match="Stopped"):
        ask_one(chat_with(server, max_cost_usd=0.02, timeout_s=0.2, **PRICED), question())
    assert len(server.calls) <= 1


def test_the_upload_warning_comes_before_anything_leaves_and_only_then(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "waylore")
    said = []
    with ChatServer(lambda call: said.append(caplog.text) or GOOD) as server:
        ask_one(chat_with(server), question(1))
        assert "About 1 request" in said[0]
        assert "leaving" not in caplog.text
        monkeypatch.setattr("waylore.language.chat.is_loopback", lambda url: False)
        ask_one(chat_with(server), question(1))
        assert "leaving" not in caplog.text
        ask_one(chat_with(server), question(2))
    assert "leaving this machine" in said[1]


def test_the_upload_warning_comes_when_only_a_repair_is_left_to_send(monkeypatch, caplog):
    monkeypatch.setattr("waylore.language.chat.is_loopback", lambda url: False)
    with ChatServer(["No idea.", error(400), GOOD]) as server:
        assert ask_one(chat_with(server), question()).failure
        caplog.clear()
        assert ask_one(chat_with(server), question()).repaired
    assert "leaving this machine" in caplog.text


def test_a_library_that_one_local_model_lacks_is_named(monkeypatch):
    def lacking(name):
        raise ImportError("\nIts processor requires the Torchvision\nlibrary. See its page.")

    monkeypatch.setitem(sys.modules, "waylore.language.decoding", SimpleNamespace(LocalLLM=lacking))
    with pytest.raises(ChatError, match=r"Torchvision library\)\. Install that"):
        ask_one(Chat(ChatSettings("some/model")), question())


def test_cache_keys_are_those_of_version_0_1_0():
    request = Request("any", [Message("user", ["Trip 0.", Picture(b"pixels")])], Answer)
    cache = _ReplyCache("https://api.openai.com/v1", "model", max_tokens=50)
    keys = [cache._path(request, cut_short).stem[:16] for cut_short in (False, True)]
    assert keys == ["49107eaa3ad0b473", "8e6e958743417ab8"]


def test_a_repair_prompt_keeps_the_wording_that_is_in_cache_keys():
    with ChatServer(lambda call: completion(None, finish="length")) as server:
        reply = ask_one(chat_with(server, max_tokens=50), question())
    assert reply.failure.endswith("raise `max_tokens=`")
    assert "(empty reply: it used up its tokens; raise --max-tokens)" in server.calls[1].text


def test_a_reply_cut_inside_an_emoji_is_cached():
    request = Request("", [Message("user", "Well?")])
    with ChatServer(["Yes \ud83d"]) as server:
        replies = [ask_one(chat_with(server), request) for _ in range(2)]
    assert [(reply.value, reply.cached) for reply in replies] == [("Yes ?", False), ("Yes ?", True)]


def test_what_was_spent_is_told_and_named_when_a_later_step_is_refused(caplog):
    caplog.set_level(logging.INFO, "waylore")
    expensive = completion(json.dumps(GOOD), prompt_tokens=300)  # $0.30
    with ChatServer(lambda call: expensive) as server:
        chat = chat_with(server, max_cost_usd=1, **PRICED)
        list(chat.ask(questions(2)))
        assert "so far: $0.60." in caplog.text
        with pytest.raises(ChatError, match=r"since \$0.60 is spent and"):
            list(chat.ask(questions(100)))


def test_a_limit_without_a_price_is_refused_before_any_long_work():
    with ChatServer([]) as server, pytest.raises(ChatError, match="`input_price=`"):
        ChatConfig(llm=("a",), base_url=server.url, max_cost=2).check_ready()
