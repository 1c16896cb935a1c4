import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageFont

from waylore.drawing import fonts, labels


@pytest.mark.parametrize("name", ["São João", "Għargħur", "Đường Nguyễn Huệ", "Тверская", "Ερμού"])
def test_european_and_vietnamese_names_need_no_system_font(name):
    assert fonts.first_renderable(name, "English") == name


def test_a_name_becomes_one_short_line():
    assert fonts.first_renderable("Cafe\u0301\n\u202e Rio\x00") == "Café Rio"
    assert fonts.first_renderable("W" * 500) == "W" * (fonts.MAX_CHARACTERS - 1) + "…"
    assert fonts.first_renderable(None, " ", "北京") == ""


def test_a_system_font_renders_what_the_bundled_font_lacks(monkeypatch, request):
    for cached in (fonts.first_renderable, fonts._font_file_for):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    bundled, has = fonts._BUNDLED, fonts._has_glyph
    other = bundled.replace("Medium", "Thin")
    monkeypatch.setattr(fonts, "SYSTEM_FONTS", ("missing.ttf", other))
    monkeypatch.setattr(
        fonts, "_has_glyph", lambda file, letter: file != bundled and has(file, letter)
    )
    assert fonts.first_renderable("北京", "Harbour") == "Harbour"
    assert fonts.text_mask("Harbour", 14).tobytes() == bytes(
        ImageFont.truetype(other, 14).getmask("Harbour")
    )


def test_cached_glyphs_match_rendering_the_whole_name():
    font = ImageFont.truetype(fonts._BUNDLED, 14, layout_engine=ImageFont.Layout.BASIC)
    mask = font.getmask("Praça Émile")
    whole = np.frombuffer(bytes(mask), np.uint8).reshape(mask.size[::-1])
    np.testing.assert_allclose(fonts.text_mask("Praça Émile", 14), whole, atol=40)


@given(st.text(st.characters(max_codepoint=0x2100), max_size=40))
def test_any_text_is_rendered_or_left_out(name):
    if text := fonts.first_renderable(name):
        assert labels._text_sprite(text, 14, "black").shape[1] < 768
        assert labels._tag_sprite(text, 14, "black", "white").size
