PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs

demo: .venv/demo
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist loadgroup

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Afresh each time, or a broken link in an unchanged page would pass.
docs: .venv/installed
	$(BIN)/python -m sphinx --quiet --fresh-env --fail-on-warning --conf-dir docs . build/docs
	@echo "Open build/docs/README.html"

# Most of the libraries' files are never imported, so bytecode is written on first use.
.venv/demo: EXTRAS := plot
.venv/installed: EXTRAS := darts,dev,docs,export,plot
.venv/demo .venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$(EXTRAS)]"
	touch $@
