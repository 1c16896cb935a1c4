import importlib.util
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

import waylore as wl
from tests import maps
from tests.chat_server import ChatServer
from tests.faults.disasters import damaged, flipped, room_for
from tests.language.asking import GOOD, ask_one, chat_with, question
from tests.roads.ranked_town import ranked_town
from waylore import roads
from waylore._io.manifest import reading_manifest, write_manifest
from waylore.language import embedding

TEXTS = [f"place {number}" for number in range(40)]


class Encoder:
    asked = 0

    def encode(self, texts, **_):
        self.asked += len(texts)
        return np.array([[int(text[6:])] * 64 for text in texts])


@pytest.fixture
def encoder(cache, monkeypatch):
    monkeypatch.setattr(embedding, "_load", lambda *_, model=Encoder(): model)  # noqa: B008
    return embedding._load()


def assert_vectors():
    assert (embedding.embed_texts(TEXTS) == np.arange(len(TEXTS))[:, None]).all()


def test_damaged_vectors_are_encoded_again(cache, encoder):
    assert_vectors()
    [path] = cache.rglob("*.sqlite")
    sound = path.read_bytes()
    for content in [b"no database" * 99, *damaged(sound, 60), *damaged(sound[:4096], 8)]:
        path.write_bytes(content)
        assert_vectors()
        assert_vectors()  # what was read before the damage showed is not in the new table
        asked = encoder.asked
        assert_vectors()
        assert encoder.asked == asked


def test_vectors_can_be_shared_and_need_no_room(cache, encoder):
    with room_for(100):
        assert_vectors()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: assert_vectors(), range(4)))
    asked = encoder.asked
    assert_vectors()
    assert encoder.asked == asked


def test_a_reply_with_a_flipped_digit_is_asked_for_again(cache):
    with ChatServer(lambda _: GOOD) as server:
        chat = chat_with(server)
        first = ask_one(chat, question())
        [path] = (path for path in cache.rglob("*.reply") if b"minutes" in path.read_bytes())
        path.write_bytes(flipped(path.read_bytes(), path.read_bytes().index(b"7}")))
        again, last = ask_one(chat, question()), ask_one(chat, question())
    assert (again.text, again.cached, last.cached) == (first.text, False, True)


def test_replies_come_without_a_cache_and_with_one_warning(cache, caplog):
    cache.write_text("a file where the folder should be")
    with ChatServer(lambda _: GOOD) as server:
        chat = chat_with(server)
        assert [ask_one(chat, question(n)).failure for n in range(2)] == [None, None]
    assert caplog.text.count("WAYLORE_CACHE") == 1


def test_a_map_needs_no_room_in_the_cache(tmp_path, cache):
    path = maps.write_grid(tmp_path / "town.osm.pbf")
    with room_for(500):
        city = wl.read_city(path)
    assert not list((cache / "maps").iterdir())
    maps.assert_same_city(city, wl.read_city(path))


@pytest.fixture
def fresh_kernel(tmp_path, monkeypatch):
    """Gives the kernel as a new run would find it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    source = tmp_path / "adding.py"
    source.write_text("from waylore._core.jit import kernel\n@kernel\ndef add(x): return x + 2\n")

    def load():
        spec = importlib.util.spec_from_file_location("adding", source)
        monkeypatch.setitem(sys.modules, "adding", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module.add

    return load


def is_loaded_from_cache(fresh_kernel):
    with numba.core.event.install_recorder("numba:compile") as compiled:
        assert fresh_kernel()(1) == 3
    return not compiled.buffer


def test_a_kernel_needs_no_room_in_the_cache(fresh_kernel):
    with room_for(100):
        assert not is_loaded_from_cache(fresh_kernel)
    assert [is_loaded_from_cache(fresh_kernel) for _ in range(2)] == [False, True]


def test_a_kernel_needs_no_cache_folder(tmp_path, monkeypatch, fresh_kernel):
    (tmp_path / "__pycache__").write_text("a file where the folder should be")
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "__pycache__"))
    assert [is_loaded_from_cache(fresh_kernel) for _ in range(2)] == [False, False]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda old: old[:-40], lambda old: bytes(len(old))]
)
def test_an_unreadable_kernel_is_compiled_again(tmp_path, fresh_kernel, suffix, damage):
    assert not is_loaded_from_cache(fresh_kernel)
    [path] = tmp_path.rglob(f"adding*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [is_loaded_from_cache(fresh_kernel) for _ in range(3)] == [False, False, True]


@pytest.fixture(scope="module", params=["trips", "roads"])
def saved(request, tmp_path_factory, simulation, helsinki):
    """A model's folder, and how to load it."""
    folder = tmp_path_factory.mktemp("saved") / "model"
    if request.param == "trips":
        wl.fit("travel-time", wl.match(simulation.trips, helsinki), engine="classic").save(folder)
        return folder, wl.load
    roads.fit(ranked_town().write(folder.with_name("town.pbf")), embeddings=False).save(folder)
    return folder, roads.load


def test_damage_to_any_file_of_a_model_is_refused_by_name(saved, tmp_path):
    folder, load = shutil.copytree(saved[0], tmp_path / "model"), saved[1]
    for path in [path for path in folder.rglob("[!.]*") if path.is_file()]:
        sound = path.read_bytes()
        for content in [*damaged(sound, 40 if path.name == "manifest.json" else 2), None]:
            path.unlink() if content is None else path.write_bytes(content)
            with pytest.raises(wl.ModelError, match=path.name):
                load(folder)
        path.write_bytes(sound)
    load(folder)


def test_a_manifest_may_be_laid_out_again_but_not_edited(saved, tmp_path):
    folder, load = shutil.copytree(saved[0], tmp_path / "model"), saved[1]
    facts = json.loads((manifest := folder / "manifest.json").read_text())
    manifest.write_text(json.dumps(facts, indent=4), newline="\r\n")
    load(folder)
    for edit in ({"seed": 9}, {"files": {}}, {"checksum": None}, {"format_version": 3}):
        manifest.write_text(json.dumps(facts | edit))
        with pytest.raises(wl.ModelError, match=r"manifest\.json .* edited"):
            load(folder)


def test_a_model_that_is_replaced_while_it_is_read_is_not_mixed(tmp_path):
    write_manifest(tmp_path, 1, {"seed": 1})
    with pytest.raises(wl.ModelError, match="Another run"), reading_manifest(tmp_path, 1):
        write_manifest(tmp_path, 1, {"seed": 2})
