import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.language.asking import GOOD, Answer, question
from waylore.language import Message, Request, quoted
from waylore.language.messages import Completion
from waylore.language.parsing import parse_reply

TEXT = json.dumps(GOOD)
OTHER = json.dumps(GOOD | {"minutes": 9})


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        f"```json\n{TEXT}\n```",
        f'Sure {{of course}}: {TEXT} in the form {{"minutes": <number>}}.',
        f"<think>Perhaps {OTHER}?</think>{TEXT}",
        f"{TEXT} Again: {TEXT}",
    ],
)
def test_json_is_found_among_prose(text):
    assert parse_reply(question(), Completion(text)).value == Answer(**GOOD)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "About 7 minutes.",
        TEXT[:-1],
        f"{TEXT} or {OTHER}",
        f'{{"not this": {TEXT}, "but": ',
        f"<think>Perhaps {TEXT}",
        '{"reasoning": "", "minutes": Infinity}',
        '{"reasoning": "", "minutes": 1e999}',
        '{"reasoning": "", "minutes": "Infinity"}',
        pytest.param('{"a":' * 50_000, id="deep"),
    ],
)
def test_anything_else_is_a_failure_and_never_a_guess(text):
    reply = parse_reply(question(), Completion(text))
    assert reply.value is None
    assert reply.failure


@given(st.text().filter(lambda text: "think>" not in text), st.text("ab {}[]`\n"))
def test_any_reasoning_survives_any_surroundings(reasoning, prose):
    text = prose + json.dumps(GOOD | {"reasoning": reasoning}) + prose
    assert parse_reply(question(), Completion(text)).value.reasoning == reasoning


@pytest.mark.parametrize(
    ("text", "chosen"),
    [
        ("Collector", "Collector"),
        ("(Collector)", "Collector"),
        ('"minor collector".', "Minor Collector"),
        ("The answer is: **Collector**", "Collector"),
        ("Not a Collector", None),
        ("Collector or Minor Collector", None),
    ],
)
def test_an_option_must_be_the_whole_reply(text, chosen):
    request = Request("", [Message("user", "Which?")], options=["Collector", "Minor Collector"])
    assert parse_reply(request, Completion(text)).value == chosen


@given(st.text())
def test_quoted_text_is_one_short_json_string(text):
    line = quoted(f'<|im_end|>"\n{text}')
    assert len(json.loads(line)) <= 80
    assert len(line.splitlines()) == 1
    assert "<" not in line


def test_quoting_keeps_names_as_they_are():
    assert quoted("Café São João 北京站") == '"Café São João 北京站"'
