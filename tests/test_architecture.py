"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import re
from collections import Counter
from pathlib import Path

import waylore
from waylore.engines.registry import ENGINES
from waylore.tasks import TASKS

SOURCE = Path(waylore.__file__).parent
TREES = {
    path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in SOURCE.rglob("*.py")
}


def nodes(kind):
    return [
        (name, node)
        for name, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, kind)
    ]


def compared(names):
    """The file and the text wherever one of these is compared with something."""
    return {
        (file, part.value)
        for file, node in nodes(ast.Compare)
        for side in (node.left, *node.comparators)
        for part in getattr(side, "elts", [side])
        if isinstance(part, ast.Constant) and part.value in names
    }


def test_no_code_outside_an_engine_tests_its_name():
    assert not [
        pair for pair in compared(list(ENGINES)) if not pair[0].startswith(f"engines/{pair[1]}/")
    ]


def test_no_code_outside_tasks_and_engines_tests_a_tasks_name():
    names = set(TASKS) - {"driver", "mode"}  # these are columns too
    found = compared(list(names))
    assert not [pair for pair in found if not pair[0].startswith(("tasks/", "engines/", "trips/"))]


def test_no_class_name_is_defined_twice():
    classes = (node for tree in TREES.values() for node in tree.body)
    counts = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_only_the_command_speaks_of_flags():
    flag = re.compile(r"(?:^|\s)--[a-z]")
    files = {file for file, node in nodes(ast.Constant) if flag.search(str(node.value))}
    # The one in parsing.py is sent to chat models, and so is in the keys of cached replies.
    # The report shows a command to copy.
    assert {file for file in files if not file.startswith("cli/")} <= {
        "__init__.py",
        "_core/flag_names.py",
        "language/parsing.py",
        "workflows/trip_report.py",
    }


def test_no_module_imports_a_private_name():
    imported = {
        (file, alias.name)
        for file, node in nodes(ast.ImportFrom)
        for alias in node.names
        if alias.name.startswith("_")
    }
    assert not imported
