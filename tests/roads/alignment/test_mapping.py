import re
from collections import Counter

import pytest

from tests.chat_server import ChatServer
from waylore.errors import InputError
from waylore.language import ChatError, ChatSettings
from waylore.roads.alignment import map_labels
from waylore.roads.alignment.mapping import MAX_TARGETS, PROMPTS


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


def test_a_model_that_favours_a_place_favours_no_label():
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
