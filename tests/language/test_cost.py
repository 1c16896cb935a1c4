import pytest

from tests.chat_server import completion
from tests.language.asking import question
from waylore.language import DEFAULT_LLM, ChatSettings
from waylore.language.cost import Prices, find_prices, min_tokens
from waylore.language.parsing import parse_completion
from waylore.language.settings import OPENAI_URL


def test_list_prices_belong_to_a_model_at_a_provider():
    prices = find_prices(ChatSettings(), DEFAULT_LLM, OPENAI_URL)
    assert 0 < prices.input < prices.output
    assert find_prices(ChatSettings(), "no-such-model", OPENAI_URL) is None
    assert find_prices(ChatSettings(), DEFAULT_LLM, "http://localhost:8000/v1") is None


def test_reasoning_tokens_and_prompt_cache_writes_are_charged_for():
    usage = {"prompt_tokens": 1000, "completion_tokens": 10, "total_tokens": 1100}
    usage["prompt_tokens_details"] = {"cache_write_tokens": 400}
    answer = parse_completion(completion("Yes.").body | {"usage": usage})
    assert Prices(1, 5, 0.25).cost_of(question(), answer) == pytest.approx((1000 + 500 + 100) / 1e6)


def test_a_server_that_counts_no_tokens_is_not_taken_to_be_free():
    answer = parse_completion(completion("Yes.").body | {"usage": None})
    assert Prices(1, 5).cost_of(question(), answer) > 0


@pytest.mark.parametrize(
    "text", ["The trip is on a road", "Praça de São João", '{"trip_id": 1200}', "北京站 到 西单"]
)
def test_the_lower_bound_is_under_a_real_tokenizers_count(text):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert min_tokens(f"{text} " * 50) <= len(tokenizer.encode(f"{text} " * 50))
