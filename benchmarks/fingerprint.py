"""A short name for the code, files and library versions that a result depends on.

Code is read as syntax, so comments, docstrings and layout don't count.
"""

import ast
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

Source = Callable[..., Any] | ModuleType | Path | str
"""A function or class, with all that it names; a package, with its data; a file; or plain text."""
_OWN_PACKAGES = ("benchmarks", "koss_plugins")
_distributions = cache(metadata.packages_distributions)


def fingerprint(sources: Iterable[Source]) -> str:
    parts = {part for source in sources for part in _parts(source)}
    return _digest("\n".join(sorted(parts)).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


@cache  # a run keeps the code that it imported, even if the files change meanwhile
def _parts(source: Source) -> frozenset[str]:
    if isinstance(source, str):
        return frozenset([source])
    if isinstance(source, Path):
        return frozenset([_digest(source.read_bytes())])
    if isinstance(source, ModuleType):
        return frozenset(_package(Path(source.__path__[0])))
    name = source.__qualname__.split(".")[0]
    return frozenset([name, *_definition(Path(inspect.getfile(source)), name, set())])


@cache
def _syntax(path: Path) -> ast.Module:
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    return tree


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _imports(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, str, str | None]]:
    """The name that each import binds, its module, and the name that it takes from there."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((x.asname or x.name.split(".")[0], x.name, None) for x in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from ((x.asname or x.name, node.module, x.name) for x in node.names)


def _names(node: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}


def _defines(node: ast.stmt, name: str) -> bool:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name == name
    if isinstance(node, ast.AnnAssign | ast.AugAssign):
        return name in _names(node.target)
    return isinstance(node, ast.Assign) and any(name in _names(x) for x in node.targets)


def _definition(path: Path, name: str, seen: set[tuple[Path, str]]) -> Iterator[str]:
    """The code of a module's `name`, and of what that names in turn.

    One of our modules that is imported whole is not followed: it must be a source itself.
    """
    if (path, name) in seen:
        return
    seen.add((path, name))
    body = _syntax(path).body
    imports = [found for found in _imports(body) if found[0] == name]
    for node in body:
        if _defines(node, name):
            yield ast.unparse(node)
            imports += _imports(ast.walk(node))
            for used in _names(node):
                yield from _definition(path, used, seen)
    for _, module, taken in imports:
        if module.split(".")[0] not in _OWN_PACKAGES:
            yield from _versions(module)
        elif taken:
            yield from _definition(Path(find_spec(module).origin), taken, seen)


def _package(folder: Path) -> Iterator[str]:
    for parent, _, files in os.walk(folder, followlinks=True):
        for path in (Path(parent, file) for file in files if "__pycache__" not in parent):
            content = path.read_bytes()
            if path.suffix == ".py":
                content = ast.unparse(_syntax(path)).encode()
                for _, module, _ in _imports(ast.walk(_syntax(path))):
                    yield from _versions(module)
            yield f"{path.relative_to(folder)} {_digest(content)}"


@cache
def _versions(module: str) -> list[str]:
    """Of the library that holds `module`, and of those that it requires."""
    top = module.split(".")[0]
    if top in sys.stdlib_module_names or top in _OWN_PACKAGES:
        return []
    libraries = _distributions().get(top, [])
    required = (line for name in libraries for line in metadata.requires(name) or ())
    names = [*libraries, *(re.split(r"[^\w.-]", x)[0] for x in required if "extra" not in x)]
    return [f"{name} {x.version}" for name in names for x in metadata.distributions(name=name)]
