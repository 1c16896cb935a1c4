import pytest

from tests.chat_server import ChatServer, error, hang
from tests.language.asking import GOOD, chat_with, questions
from waylore.language import ChatError
from waylore.language.failures import FAILURES_IN_A_ROW


def number_of(call):
    return int(call.text.split()[1].rstrip("."))


@pytest.mark.parametrize(
    ("response", "advice"),
    [
        (error(400, "request exceeds the available context size"), "`max_pictures=`"),
        (error(400, "Not a chat model."), "Not a chat model.*`llm=`"),
        ("No idea.", 'the model wrote "No idea.".*stronger model'),
    ],
)
def test_a_run_whose_first_requests_fail_alike_stops_with_advice(response, advice):
    with ChatServer(lambda call: response) as server, pytest.raises(ChatError, match=advice):
        list(chat_with(server, concurrency=1).ask(questions(500)))
    assert len(set(map(number_of, server.calls))) == FAILURES_IN_A_ROW


def test_a_run_too_short_to_stop_gives_its_failures_and_the_advice(caplog):
    with ChatServer(lambda call: "No idea.") as server:
        assert all(reply.failure for reply in chat_with(server).ask(questions(3)))
    assert "3 of 3 requests failed: 3 invalid reply. Name a stronger model" in caplog.text


def test_cached_failures_do_not_stop_the_next_run():
    with ChatServer(lambda call: GOOD if number_of(call) > 9 else "No idea.") as server:
        with pytest.raises(ChatError):
            list(chat_with(server, concurrency=1).ask(questions(12)))
        assert sum(not reply.failure for reply in chat_with(server).ask(questions(12))) == 2


def test_after_an_answer_only_an_outage_stops_the_run():
    with ChatServer(lambda call: error(400) if number_of(call) else GOOD) as server:
        assert len(list(chat_with(server, concurrency=1).ask(questions(12)))) == 12
        server.script = lambda call: error(503)
        with pytest.raises(ChatError, match="try again later"):
            list(chat_with(server).ask(questions(500)))


def test_a_server_that_never_answers_in_time_stops_the_run():
    with ChatServer(lambda call: hang()) as server, pytest.raises(ChatError, match="`timeout_s=`"):
        list(chat_with(server, timeout_s=0.1).ask(questions(500)))
    assert len(server.calls) <= 2
