import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageFont

from waylore.drawing import fonts, sprites


@pytest.mark.parametrize("name", ["São João", "Għargħur", "Đường Nguyễn Huệ", "Тверская", "Ερμού"])
def test_european_and_vietnamese_names_need_no_system_font(name):
    assert fonts.legible(name, "English") == name


def test_a_name_becomes_one_short_line():
    assert fonts.legible("Cafe\u0301\n\u202e Rio\x00") == "Café Rio"
    assert fonts.legible("W" * 500) == "W" * (fonts.MAX_CHARACTERS - 1) + "…"
    assert fonts.legible(None, " ", "北京") == ""


def test_a_system_font_sets_what_the_own_font_lacks(monkeypatch, request):
    for cached in (fonts.legible, fonts._file_for):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    own, has = fonts._OWN, fonts._has
    other = own.replace("Medium", "Thin")
    monkeypatch.setattr(fonts, "SYSTEM_FONTS", ("missing.ttf", other))
    monkeypatch.setattr(fonts, "_has", lambda file, letter: file != own and has(file, letter))
    assert fonts.legible("北京", "Harbour") == "Harbour"
    assert fonts.ink("Harbour", 14).tobytes() == bytes(
        ImageFont.truetype(other, 14).getmask("Harbour")
    )


def test_copied_letters_look_like_the_whole_name():
    font = ImageFont.truetype(fonts._OWN, 14, layout_engine=ImageFont.Layout.BASIC)
    mask = font.getmask("Praça Émile")
    whole = np.frombuffer(bytes(mask), np.uint8).reshape(mask.size[::-1])
    np.testing.assert_allclose(fonts.ink("Praça Émile", 14), whole, atol=40)


@given(st.text(st.characters(max_codepoint=0x2100), max_size=40))
def test_any_text_is_set_or_left_out(name):
    if text := fonts.legible(name):
        assert sprites.words(text, 14, "black").shape[1] < 768
        assert sprites.tag(text, 14, "black", "white").size
