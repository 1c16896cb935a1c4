"""The manual's pages, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    """The language and the text of each fenced block, with continued lines joined."""
    return [(kind, text.replace("\\\n", "")) for kind, text in FENCED.findall(read(page))]


def prose(page):
    return FENCED.sub("", read(page))
