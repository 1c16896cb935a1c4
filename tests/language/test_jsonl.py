import json

import pytest

from tests.chat_server import ChatServer, Response, batch_output, error
from tests.language.asking import GOOD, chat_with, picture, question, questions
from waylore.errors import InputError, OutputError
from waylore.language import DEFAULT_LLM, ChatSettings, export_requests, import_replies, jsonl


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def by_number(call):
    return GOOD | {"minutes": float(call.text.split()[1]) + 1}


def test_an_export_is_in_the_batch_format_and_repeats_exactly(tmp_path):
    asked = [question("é/" * 60, picture()), question(1), question(1)]
    [first], [second] = (export_requests(asked, tmp_path / name) for name in "ab")
    rows = [json.loads(line) for line in first.read_text().splitlines()]
    assert first.read_bytes() == second.read_bytes()
    assert len({row["custom_id"] for row in rows}) == len(rows) == 2
    assert len(rows[0]["custom_id"]) <= 64
    assert (rows[0]["method"], rows[0]["url"]) == ("POST", "/v1/chat/completions")
    assert rows[0]["body"]["store"] is False
    assert rows[0]["body"]["response_format"]["json_schema"]["strict"]
    assert rows[0]["body"]["prompt_cache_options"] == {"mode": "explicit"}
    [older] = export_requests(asked, tmp_path / "c", ChatSettings("gpt-4o"))
    assert "prompt_cache_options" not in older.read_text()
    assert rows[0]["body"]["model"] == DEFAULT_LLM


@pytest.mark.parametrize(("limit", "value"), [("MAX_REQUESTS", 2), ("MAX_BYTES", 1300)])
def test_an_export_is_split_and_leaves_no_stale_part(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(jsonl, limit, value)
    parts = export_requests(questions(5), tmp_path / "r.jsonl")
    assert [part.name for part in parts] == ["r.jsonl", "r.2.jsonl", "r.3.jsonl"]
    assert [len(part.read_text().splitlines()) for part in parts] == [2, 2, 1]
    export_requests(questions(1), tmp_path / "r.jsonl")
    assert names(tmp_path) == ["r.jsonl"]


def test_a_failed_export_changes_nothing_and_other_files_are_safe(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_REQUESTS", 2)
    (tmp_path / "r.3.jsonl").write_text("mine")
    before = [part.read_bytes() for part in export_requests(questions(3), tmp_path / "r.jsonl")]
    with pytest.raises(OutputError, match=r"r\.3\.jsonl"):
        export_requests(questions(9)[3:], tmp_path / "r.jsonl")
    assert names(tmp_path) == ["r.2.jsonl", "r.3.jsonl", "r.jsonl"]
    after = [(tmp_path / name).read_bytes() for name in ("r.jsonl", "r.2.jsonl", "r.3.jsonl")]
    assert after == [*before, b"mine"]


def test_replies_come_in_any_order_with_missing_duplicate_and_unknown_ids(tmp_path, caplog):
    caplog.set_level("INFO", "waylore")
    [sent] = export_requests(questions(6), tmp_path / "r.jsonl")
    good, failed, prose = (
        batch_output(sent, script) for script in (by_number, lambda c: error(400), lambda c: "Hm.")
    )
    expired = json.loads(good[4]) | {"response": None, "error": {"code": "batch_expired"}}
    output, errors = tmp_path / "output.jsonl", tmp_path / "errors.jsonl"
    output.write_text(f"{good[5]}{prose[3]}{good[1]}\n{good[0]}", "utf-8-sig", newline="\r\n")
    errors.write_text(failed[1] + json.dumps(expired))
    asked = [*questions(5), question(5, "Now with another map.")]
    replies = import_replies(asked, [errors, output], ChatSettings(corpus=tmp_path / "corpus"))
    outcomes = [r.failure.partition(":")[0] if r.failure else r.value.minutes for r in replies]
    assert outcomes == [1, 2, "no reply", "invalid reply", "rejected", "no reply"]
    assert replies[0].cost_usd > 0
    for note in ("2 requests have no reply", "1 replies belong to other", "1 ids recur"):
        assert note in caplog.text
    assert f"4 requests failed, such as for {asked[2].id} (no reply" in caplog.text
    assert len((tmp_path / "corpus").read_text().splitlines()) == 4


def test_only_the_failures_of_a_batch_are_exported_again(tmp_path):
    def unreliable(call):
        broken = Response({"choices": [{"finish_reason": "error", "message": {"content": "{"}}]})
        unfit = error(400, "'response_format' of type 'json_schema' is not supported.")
        return {"Trip 1.": unfit, "Trip 2.": "Hm.", "Trip 3.": broken}.get(call.text, GOOD)

    first, second, sent = (tmp_path / f"{name}.jsonl" for name in ("first", "second", "r"))
    export_requests(questions(6), sent)
    first.write_text("".join(batch_output(sent, unreliable)[:5]))
    with pytest.raises(InputError, match="None of the 5 replies"):
        export_requests([question(0, "Another prompt.")], sent, reply_files=[first])
    export_requests(questions(6), sent, reply_files=[first])
    rows = [json.loads(line) for line in sent.read_text().splitlines()]
    assert [row["custom_id"][0] for row in rows] == ["1", "2", "3", "5"]
    assert "response_format" not in rows[0]["body"]

    second.write_text("".join(batch_output(sent, by_number)))
    replies = import_replies(questions(6), [first, second])
    assert [reply.value.minutes for reply in replies] == [7, 2, 3, 4, 7, 6]
    with pytest.raises(InputError, match="none is left"):
        export_requests(questions(6), sent, reply_files=[first, second])


def test_an_export_does_not_replace_replies(tmp_path):
    [sent] = export_requests(questions(2), tmp_path / "r.jsonl")
    (output := tmp_path / "output.jsonl").write_text(paid := "".join(batch_output(sent, by_number)))
    with pytest.raises(OutputError, match="another file"):
        export_requests(questions(2), output)
    assert output.read_text() == paid


def test_the_wrong_file_is_named_as_such(tmp_path):
    [sent] = export_requests(questions(2), tmp_path / "r.jsonl")
    (output := tmp_path / "output.jsonl").write_text("".join(batch_output(sent, by_number)))
    with pytest.raises(InputError, match="holds requests"):
        import_replies(questions(2), [sent])
    with pytest.raises(InputError, match="None of the 2 replies"):
        import_replies([question(0, "Another prompt.")], [output])
    output.write_text(output.read_text()[:-30])
    with pytest.raises(InputError, match="Line 2"):
        import_replies(questions(2), [output])


def test_replies_that_are_not_utf_8_are_refused(tmp_path):
    [sent] = export_requests(questions(2), tmp_path / "r.jsonl")
    lines = "".join(batch_output(sent, by_number)).replace("short", "süß")
    (output := tmp_path / "output.jsonl").write_text(lines, "latin-1")
    with pytest.raises(InputError, match="not UTF-8"):
        import_replies(questions(2), [output])


def test_a_corpus_holds_each_exchange_once_even_after_a_kill(tmp_path):
    path = tmp_path / "corpus.jsonl"
    with ChatServer(lambda call: GOOD) as server:
        list(chat_with(server, corpus=path).ask(questions(2)))
        path.write_bytes(path.read_bytes()[:-20])
        list(chat_with(server, corpus=path).ask(questions(3)))
    rows = sorted(map(json.loads, path.read_text().splitlines()), key=lambda row: row["id"])
    assert [row["id"] for row in rows] == ["0", "1", "2"]
    assert [turn["content"] for turn in rows[0]["messages"]] == ["Trip 0.", json.dumps(GOOD)]


def test_another_file_is_not_taken_for_a_corpus(tmp_path):
    (path := tmp_path / "trips.csv").write_text("lon,lat")
    with ChatServer([]) as server, pytest.raises(OutputError):
        chat_with(server, corpus=path)
    assert path.read_text() == "lon,lat"
