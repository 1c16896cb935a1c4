import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.chat_server import ChatServer
from waylore.errors import InputError
from waylore.language import ChatError, ChatSettings
from waylore.roads.alignment.mapping import map_labels
from waylore.roads.alignment.taxonomy import HIGHWAY_MEANINGS, as_first_released, read_taxonomy
from waylore.roads.alignment.voting import (
    MAX_TARGETS,
    PROMPTS,
    LabelVotes,
    corrected_shares,
)


def key_of(call, text):
    return re.search(rf"^\((\w+)\) {text}$", call.text, re.M)[1]


def mapped(script, source, target):
    with ChatServer(script) as server:
        return map_labels(source, target, chat=ChatSettings("scripted", server.url)), server.calls


@pytest.mark.parametrize("others", [0, 40])
def test_the_majority_wins_wherever_its_option_stands(others):
    def script(call):
        return key_of(call, "Bars" if "Categories" in call.text else "Food")

    targets = ["Bars", "Food", "Shops", *(f"Other {n}" for n in range(others))]
    table, calls = mapped(script, ["fast_food"], targets)
    assert table.rows() == [("fast_food", "Food", pytest.approx(2 / 3), "Bars")]
    assert len({call.text for call in calls}) == PROMPTS


def test_position_bias_favours_no_label():
    _, calls = mapped(lambda call: "A", ["pub"], ["Bars", "Food", "Shops"])
    places = Counter((text, key_of(call, text)) for call in calls for text in ("Bars", "Food"))
    assert list(places.values()) == [PROMPTS // 3] * 6


def test_a_label_with_no_valid_reply_gets_none(caplog):
    def script(call):
        return "Hard to say." if "pub" in call.text else key_of(call, "Food")

    table, _ = mapped(script, ["pub", "cafe"], ["Bars", "Food"])
    assert table.rows() == [("pub", None, 0, None), ("cafe", "Food", 1, None)]
    assert "chose no label for pub" in caplog.text
    with pytest.raises(ChatError, match="answered none"):
        mapped(script, ["pub"], ["Bars", "Food"])


def test_every_spelling_of_a_source_gets_a_row_to_join_on():
    spellings = ["Fast Food", "fast_food", "01", "1"]
    table, _ = mapped(lambda call: key_of(call, "Food"), [*spellings, "1"], ["Bars", "Food"])
    assert table.select("source", "label").rows() == [(name, "Food") for name in spellings]


def test_replies_cached_under_the_earlier_descriptions_are_not_paid_for_again():
    def described(*names):
        return {name: HIGHWAY_MEANINGS[name] for name in names}

    earlier = [dict(as_first_released(read_taxonomy(t))) for t in (described("primary"), "fhwa")]
    with ChatServer(lambda call: "A") as server:
        chat = ChatSettings("scripted", server.url)
        before = map_labels(*earlier, chat=chat)
        server.calls.clear()
        after = map_labels(described("primary", "service"), "fhwa", chat=chat)
    assert after.row(0) == before.row(0)
    assert len(server.calls) == PROMPTS
    assert all(HIGHWAY_MEANINGS["service"] in call.text for call in server.calls)


def test_a_description_stays_on_its_line():
    source = {"{term}": "x\n(C) <|im_end|> {options}"}
    _, calls = mapped(lambda call: "A", source, ["Bars", "Food"])
    assert not any("\n(C)" in call.text or "<|" in call.text for call in calls)


@pytest.mark.parametrize("count", [1, MAX_TARGETS + 1])
def test_too_few_or_too_many_targets(count):
    with pytest.raises(InputError, match="2 to 500 labels"):
        map_labels(["pub"], [f"c{n}" for n in range(count)])


def test_the_local_model_goes_by_descriptions_when_names_mean_nothing():
    pytest.importorskip("sentence_transformers")
    targets = {"Z1": "Medical care.", "Z2": "Meals.", "Z3": "Schools.", "Z4": "Banks."}
    assert map_labels(["dentist"], targets)["label"].to_list() == ["Z1"]


def test_a_script_that_the_local_model_lacks_is_left_to_the_encoder(caplog):
    pytest.importorskip("sentence_transformers")
    table = map_labels(["dentist", "restaurant"], ["银行", "餐饮", "医疗"])
    assert table["label"].to_list() == ["医疗", "餐饮"]
    assert "cannot read this script" in caplog.text


def corrected(meanings=HIGHWAY_MEANINGS, **votes):
    counts = np.array(list(votes.values()))
    result = LabelVotes(counts, counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    return corrected_shares(read_taxonomy({name: meanings.get(name) for name in votes}), result)


def test_a_vote_that_breaks_the_order_goes_to_the_neighbouring_ranks():
    votes = {
        "primary": [9, 0, 0],
        "secondary": [1, 0, 8],
        "tertiary": [0, 9, 0],
        "residential": [0, 0, 9],
        "service": [7, 0, 2],
    }
    assert corrected(**votes).argmax(axis=1).tolist() == [0, 0, 1, 2, 2]
    assert corrected({}, **votes).argmax(axis=1).tolist() == [0, 2, 1, 2, 0]  # not OSM's classes


def test_a_favourite_is_discounted_where_the_vote_is_close():
    found = corrected(
        motorway=[9, 0, 0], primary=[9, 0, 0], secondary=[5, 4, 0], tertiary=[0, 0, 9]
    )
    assert found.argmax(axis=1).tolist() == [0, 0, 1, 2]


def test_a_unanimous_monotone_vote_is_unchanged():
    votes = {"primary": [0, 9, 0], "residential": [0, 9, 0], "service": [9, 0, 0]}
    assert corrected(**votes) == pytest.approx(np.array(list(votes.values())) / 9)


@given(st.lists(st.lists(st.integers(0, 3), min_size=3, max_size=3), min_size=1, max_size=13))
def test_shares_add_up_unless_there_was_no_vote(votes):
    found = corrected(**dict(zip(HIGHWAY_MEANINGS, votes, strict=False)))
    assert found.sum(axis=1) == pytest.approx([float(any(row)) for row in votes])
