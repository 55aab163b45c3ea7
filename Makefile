PYTHON ?= python3
CONSTRAINTS ?= constraints.txt
BIN := .venv/bin
# Named after the constraints file, so that choosing another installs again.
INSTALLED := .venv/installed-$(notdir $(CONSTRAINTS))

.PHONY: setup demo test test-all test-colab lint docs bench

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

# Also the full matrix of kills, and the launches under FSDP2 and DeepSpeed.
test-all: setup
	$(BIN)/python -m pip install -c $(CONSTRAINTS) deepspeed
	ALL_KILLS=1 MORPH_TRL_TEST_SHARDED=1 $(BIN)/pytest -n 2 $(ARGS)

# The notebook in a fresh kernel, then the tests, on the oldest supported torch and libraries. Downloads about 3 GB.
test-colab:
	$(PYTHON) -m venv --clear .venv-colab
	.venv-colab/bin/pip install -r tests/colab/requirements.txt
	.venv-colab/bin/python tests/colab/run_notebook.py
	.venv-colab/bin/pip install -e '.[dev]'
	.venv-colab/bin/pytest -n 2 $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python -m pip install --quiet -c $(CONSTRAINTS) -e '.[docs]'
	$(BIN)/mkdocs build

bench: setup
	$(BIN)/python -m benchmarks.speed $(if $(MODEL),--model $(MODEL)) $(if $(DEVICE),--device $(DEVICE)) $(if $(QUICK),--quick) \
		$(if $(LLAMA_CPP),--llama_cpp $(LLAMA_CPP)) $(ARGS)
