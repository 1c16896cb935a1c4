import numpy as np
import pytest

from waylore.errors import InputError
from waylore.language import embedding
from waylore.language.embedding import embed_texts


class Counter:
    """Stands in for a text model, and keeps what it was asked."""

    def __init__(self):
        self.asked = []

    def encode(self, texts, **options):
        self.asked += texts
        return np.array([[len(text), 1] for text in texts])


@pytest.fixture
def counter(monkeypatch, tmp_path):
    model = Counter()
    monkeypatch.setenv("WAYLORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(embedding, "_load", lambda *_: model)
    return model


def test_the_default_model_reads_several_languages():
    school, escola, koulu, fuel = embed_texts(["school", "escola", "koulu", "petrol station"])
    assert school @ school == pytest.approx(1, abs=1e-5)
    assert min(school @ escola, school @ koulu) > school @ fuel + 0.3


def test_each_distinct_text_is_encoded_once(counter):
    assert embed_texts(["ccc", "a", "ccc"])[:, 0].tolist() == [3, 1, 3]
    assert embed_texts(["a", "007", "7", "ccc"])[:, 0].tolist() == [1, 3, 1, 3]
    assert sorted(counter.asked) == ["007", "7", "a", "ccc"]


def test_no_texts_give_no_rows_of_the_same_width(counter):
    assert embed_texts([]).shape == (0, 2)


def test_models_do_not_share_vectors_and_a_changed_folder_is_another_model(counter, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    for model in ("one", "other", "one", str(folder), str(folder)):
        embed_texts(["a"], model)
    (folder / "model.safetensors").write_text("")
    embed_texts(["a"], str(folder))
    assert len(counter.asked) == 4


def test_a_cache_that_cannot_be_written_costs_only_time(counter, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert embed_texts(["ab"]).tolist() == [[2, 1]]


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(InputError, match=tmp_path.name):
        embed_texts(["a"], str(tmp_path))
