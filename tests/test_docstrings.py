"""Everything public says what its arguments mean, for `help` and for the reference."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

PACKAGES = ["koss_plugins", *(f"koss_plugins.{x}" for x in ("ops", "tuning", "deploy", "insight"))]
# These need Darts, so they are public without being in `__all__`.
OPTIONAL = {"koss_plugins": ["KOSSModel", "TimeProModel"], "koss_plugins.tuning": ["tune"]}


def public_callables(package):
    """Classes and functions by name, with the methods that each class itself defines."""
    module = importlib.import_module(package)
    for name in {*module.__all__, *OPTIONAL.get(package, ())}:
        found = getattr(module, name)
        if inspect.isclass(found) or inspect.isfunction(found):
            yield name, found
        for member in vars(found) if inspect.isclass(found) else ():
            if not member.startswith("_") and inspect.isroutine(method := getattr(found, member)):
                yield f"{name}.{member}", method


def arguments(function):
    """A class has those of a constructor that is written in Python, and otherwise none."""
    if inspect.isclass(function):
        function = next(filter(inspect.isfunction, (function.__init__, function.__new__)), None)
    names = inspect.signature(function).parameters if function else ()
    return set(names) - {"self", "cls", "_cls"}


def documented(function):
    section = re.search(r"^Args:\n((?: {4}.*\n?)+)", inspect.getdoc(function) or "", re.MULTILINE)
    return set(re.findall(r"^ {4}\**(\w+): \S", section[1] if section else "", re.MULTILINE))


@pytest.mark.parametrize("package", PACKAGES)
def test_the_documented_arguments_are_the_real_ones(package):
    found = dict(public_callables(package))
    assert found
    assert [name for name, function in found.items() if not function.__doc__] == []
    differences = {name: arguments(x) ^ documented(x) for name, x in found.items()}
    assert {name: sorted(names) for name, names in differences.items() if names} == {}


def test_the_reference_lists_what_is_not_found_through_all():
    pages = (Path(__file__).parents[1] / "docs/reference").glob("*.rst")
    listed = re.findall(r"auto\w+:: (\S+)", "".join(page.read_text() for page in pages))
    named = [*importlib.import_module("koss_plugins").__all__, *OPTIONAL["koss_plugins"]]
    expected = {*PACKAGES[1:], "koss_plugins.tuning.tune", *(f"koss_plugins.{x}" for x in named)}
    assert expected <= set(listed)
