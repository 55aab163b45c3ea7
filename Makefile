PYTHON ?= python3
CONSTRAINTS ?= constraints.txt
BIN := .venv/bin
# Named after the constraints file, so that choosing another installs again.
INSTALLED := .venv/installed-$(notdir $(CONSTRAINTS))

.PHONY: setup demo test lint bench

setup: $(INSTALLED)

# torch goes first and alone, so that no other package chooses its build.
# pip would compile on one core, and the libraries' own tests too. A few files are for later Pythons, and do not compile.
$(INSTALLED): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile -c $(CONSTRAINTS) torch
	$(BIN)/python -m pip install --no-compile -c $(CONSTRAINTS) -e '.[dev]'
	$(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib morph_trl || true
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
