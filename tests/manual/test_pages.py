"""The manual says nothing that leads nowhere, and leaves no public name out."""

import inspect
import re
import shlex

import pytest
from typer.main import get_command

import waylore as wl
from tests.manual.pages import PAGES, ROOT, blocks, prose, read
from waylore._core.options import option_fields
from waylore.batch.partitions import Written
from waylore.cli.app import build_app
from waylore.engines.registry import ENGINES
from waylore.report.explanation import Explained
from waylore.roads.semantic import Settings

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
FLAG = re.compile(r"(?<![\w-])--?[a-z][a-z-]*(?![\w-])")


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!https?:)([^)]*)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(group=None, path=()):
    """The flags of each command and group, by its words."""
    group = group or get_command(build_app())
    named = (flag for option in group.params for flag in (*option.opts, *option.secondary_opts))
    found = {path: {"--help", *(flag for flag in named if flag.startswith("-"))}}
    for name, command in getattr(group, "commands", {}).items():
        found |= commands(command, (*path, name))
    return found


COMMANDS = commands()
FLAGS = set().union(*COMMANDS.values())


def spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def command_lines(page):
    """In code, whatever follows `waylore`, or starts with a command and has more words."""
    shell = (text for kind, text in blocks(page) if kind in ("", "sh"))
    lines = [part.strip() for text in shell for part in re.split(r"\n|&&| -m ", text)]
    for line in [*lines, *spans(page)]:
        first, _, rest = line.partition(" ")
        if first == "waylore" and rest and not rest.startswith("@"):
            yield rest
        elif (first,) in COMMANDS and rest and line not in lines:
            yield line


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.exists(), file
        assert not anchor or anchor in anchors(file), f"{file.name}#{anchor}"


def test_the_readme_lists_every_page():
    listed = {file for file, _ in links(ROOT / "README.md")}
    assert set(PAGES) - listed == {ROOT / "README.md"}


@each_page
def test_commands_exist_and_take_their_flags(page):
    for line in command_lines(page):
        words = shlex.split(line, comments=True)
        path = max((path for path in COMMANDS if tuple(words[: len(path)]) == path), key=len)
        after = words[len(path) :]
        if any(other[:-1] == path for other in COMMANDS if other):
            assert not after or not after[0][0].islower(), line
        assert set(FLAG.findall(" ".join(after))) <= COMMANDS[path], line


@each_page
def test_flags_named_alone_exist(page):
    if page.name != "benchmarks.md":  # its scripts have flags of their own
        named = {flag for span in spans(page) if span[:2] == "--" for flag in FLAG.findall(span)}
        assert named <= FLAGS | {"--cpu"}  # accelerate's


def test_every_command_and_flag_is_in_the_manual():
    table, everything = read("docs/commands.md"), "".join(map(read, PAGES))
    assert [path for path in COMMANDS if path and f"`{' '.join(path)}" not in table] == []
    named = {flag.replace("--no-", "--") for flag in FLAG.findall(everything)}
    assert {flag.replace("--no-", "--") for flag in FLAGS} <= named


@each_page
def test_python_examples_name_what_exists(page):
    for kind, text in blocks(page):
        if kind == "python":
            compile(text, page.name, "exec")
    assert set(re.findall(r"\bwl\.(\w+)", read(page))) <= set(wl.__all__)
    assert set(re.findall(r"\bwl\.roads\.(\w+)", read(page))) <= set(wl.roads.__all__)


def as_written(name, function):
    """A signature as the reference gives it: no types, and no `self`."""
    signature = inspect.signature(function)
    kept = (each for each in signature.parameters.values() if each.name != "self")
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in kept])
    return f"`{name}{bare}`".replace("'", '"')


def test_the_reference_gives_every_call_as_it_is():
    reference, expected = read("docs/python.md"), []
    for prefix, module in (("wl", wl), ("wl.roads", wl.roads)):
        for name in module.__all__:
            thing, name = getattr(module, name), f"{prefix}.{name}"
            expected.append(as_written(name, thing) if inspect.isfunction(thing) else f"`{name}`")
    options = (name for engine in ENGINES.values() for name in option_fields(engine.config))
    expected += [f"`{name}`" for name in (*options, *Settings.__annotations__)]
    assert [text for text in expected if text not in reference] == []


@pytest.mark.parametrize(
    "kind",
    [
        *(wl.Trips, wl.Box, wl.City, wl.MatchedTrips, wl.Model, wl.Evaluation, wl.Analysis),
        *(wl.Planner, wl.roads.RoadModel, Explained, Written),
    ],
)
def test_the_reference_gives_every_public_member(kind):
    [section] = re.findall(
        rf"### `[\w.]*\b{kind.__name__}`\n(.*?)\n#", read("docs/python.md"), re.S
    )
    members = {name for name in (*vars(kind), *kind.__annotations__) if name[0] != "_"}
    for name in members:
        member = getattr(kind, name, None)
        assert (as_written(name, member) if callable(member) else f"`{name}`") in section
