"""Sphinx's settings for `make docs`: the README, these pages, and a reference from the docstrings.

The source folder is the repository's root, so a link means here what it means in a checkout.
"""

import sys
from pathlib import Path
from typing import Any

from sphinx.util.inspect import signature, stringify_signature

sys.path.insert(0, str(Path(__file__).parents[1]))

project = html_title = "koss_plugins"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*", "build", "data"]
html_theme = "furo"
html_show_copyright = html_copy_source = False
highlight_language = "none"
myst_heading_anchors = 4
smartquotes = False  # "auto" is a value to type

default_role = "literal"  # docstrings put code in single backticks, as Markdown does
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
python_maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

# The sidebar. It is no part of the README, which has to read as plain Markdown.
_CONTENTS = """
```{toctree}
:hidden:
:glob:
docs/models
docs/koss
docs/timepro
docs/neuralforecast
docs/darts
docs/messy-data
docs/demand
docs/tuning
docs/insight
docs/deploy
docs/*
CHANGELOG
```

```{toctree}
:caption: Reference
:hidden:
:glob:
docs/reference/models
docs/reference/*
```
"""


def _add_contents(app: Any, page: str, source: list[str]) -> None:
    if page == root_doc:
        source[0] += _CONTENTS


def _keep_indented_blocks(
    app: Any, kind: str, name: str, thing: Any, options: Any, lines: list[str]
) -> None:
    """An indented block in a docstring holds equations or code, which would be set as a quote."""
    for i in reversed(range(2, len(lines))):
        follows_text = lines[i - 2][:1].strip() and not lines[i - 2].endswith("::")
        if follows_text and not lines[i - 1] and lines[i].startswith("    "):
            lines[i:i] = ["::", ""]


def _constructor_signature(
    app: Any, kind: str, name: str, thing: Any, options: Any, found: str | None, returns: Any
) -> tuple[str, None] | None:
    """Darts' metaclass hides it, and with it the defaults."""
    if kind != "class" or found != "(*args, **kwargs)":
        return None
    own = signature(thing.__init__, bound_method=True)
    return stringify_signature(own, show_return_annotation=False, unqualified_typehints=True), None


def _skip_tuple_fields(app: Any, kind: str, name: str, thing: Any, *_: Any) -> bool | None:
    """A named tuple's own docstring describes them."""
    return True if str(thing.__doc__).startswith("Alias for field number") else None


def setup(app: Any) -> None:
    app.connect("source-read", _add_contents)
    app.connect("autodoc-process-docstring", _keep_indented_blocks, priority=400)  # before napoleon
    app.connect("autodoc-process-signature", _constructor_signature)
    app.connect("autodoc-skip-member", _skip_tuple_fields)
