import subprocess
import sys

import pytest

from waylore.cli.options import chat_settings
from waylore.errors import InputError
from waylore.language import DEFAULT_LLM, Chat, ChatSettings
from waylore.language.settings import OPENAI_URL, is_loopback, key_variable


@pytest.mark.parametrize("llm", [None, "gpt-5", "llava:7b"])
def test_no_server_is_guessed_from_a_name_or_the_environment(llm, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setenv("OPENAI_BASE_URL", OPENAI_URL)
    with pytest.raises(InputError, match="`base_url="):
        Chat(ChatSettings(llm))


def test_the_model_name_and_its_defaults(tmp_path):
    assert ChatSettings("owner/name").model_name("a/b") == "owner/name"
    assert ChatSettings().model_name("a/b") == "a/b"
    assert ChatSettings(str(tmp_path)).model_name() == str(tmp_path.resolve())
    assert ChatSettings(base_url=OPENAI_URL).model_name("a/b") == DEFAULT_LLM
    with pytest.raises(InputError, match="`llm=`"):
        ChatSettings(base_url="http://localhost:1/v1").model_name("a/b")


@pytest.mark.parametrize(
    "url",
    ["https://me:secret@a.test/v1", "https://a.test?key=secret", "secret:80", "http://a:secret"],
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(InputError) as raised:
        ChatSettings("model", url)
    assert "secret" not in str(raised.value)


def test_a_pasted_url_is_the_same_server():
    pasted = ChatSettings(base_url=" https://API.openai.com/v1/chat/completions/")
    assert pasted.base_url == OPENAI_URL


def test_openais_key_goes_only_to_openai_or_where_the_user_paired_it(monkeypatch):
    assert key_variable(OPENAI_URL) == "OPENAI_API_KEY"
    for url in ("http://api.openai.com/v1", "https://api.openai.com.a.test", "http://localhost"):
        assert key_variable(url) == "WAYLORE_API_KEY"
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.test/v1/")
    assert key_variable("https://gateway.test/v1") == "OPENAI_API_KEY"


def test_what_counts_as_this_machine():
    assert all(is_loopback(f"http://{host}:80") for host in ("localhost", "127.0.0.2", "[::1]"))
    assert not any(is_loopback(f"http://{host}") for host in ("localhost.a.test", "192.0.2.1"))


@pytest.mark.parametrize(
    "given", [{"max_cost_usd": float("nan")}, {"input_price": 1.0}, {"timeout_s": 0}]
)
def test_invalid_limits_are_refused(given):
    with pytest.raises(InputError):
        ChatSettings(**given)


def test_the_command_lines_options_become_settings():
    assert chat_settings({"llm": ["a/a"], "max_cost": 3}) == ChatSettings("a/a", max_cost_usd=3)
    assert chat_settings({}) == ChatSettings()
    with pytest.raises(InputError, match="one `llm=`"):
        chat_settings({"llm": ["a/a", "b/b"]})


def test_importing_loads_no_heavy_library():
    heavy = "{'openai', 'pydantic', 'torch', 'PIL', 'numpy'}"
    code = f"import sys, waylore.language, waylore.cli.app; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
