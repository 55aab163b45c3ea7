PYTHON ?= python3
CONSTRAINTS ?= constraints.txt
BIN := .venv/bin
# Named after the constraints file, so that choosing another installs again.
INSTALLED := .venv/installed-$(notdir $(CONSTRAINTS))

.PHONY: setup demo test lint bench

setup: $(INSTALLED)

# torch goes first and alone, so that no other package chooses its build.
# Most of what is installed is never imported, so Python is left to compile what is.
$(INSTALLED): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile -c $(CONSTRAINTS) torch
	$(BIN)/python -m pip install --no-compile -c $(CONSTRAINTS) -e '.[dev]'
	rm -f .venv/installed-*
	touch $@

demo: setup
	$(BIN)/morph-trl run arithmetic $(ARGS)

test: setup
	$(BIN)/pytest -n 2 $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.speed $(if $(MODEL),--model $(MODEL)) $(if $(DEVICE),--device $(DEVICE)) $(if $(QUICK),--quick) $(ARGS)
