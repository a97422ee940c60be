VENV ?= .venv
PYTHON ?= python3
GPUS ?= real
LHOTSE2 ?= lhotse==2.0.0a7
LHOTSE2_TESTS ?= indexed or shar-2-False or stateful-2-False or draws_one_batch or twice_on_purpose
# torch is pinned here only. The package itself accepts the torch that a user has.
TORCH := torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test lint test-install test-lhotse2 test-gpu test-icefall survey reference

demo: $(VENV)/.ready
	$(BIN)/safetrain demo

test: $(VENV)/.ready
	$(BIN)/python -m pytest -q -n 3 --dist worksteal

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The last commit, from its wheel and then from its git URL, runs the tutorial in a new environment outside the checkout.
test-install: $(VENV)/.ready
	@set -e; tmp=$$(mktemp -d); trap 'rm -rf "$$tmp"' EXIT; pip="$$tmp/venv/bin/pip --quiet"; \
	$(PYTHON) -m venv "$$tmp/venv"; \
	$$pip install --no-compile $(TORCH); \
	mkdir "$$tmp/source"; git archive HEAD | tar -x -C "$$tmp/source"; \
	$$pip wheel --no-deps --wheel-dir "$$tmp" "$$tmp/source"; \
	for package in "$$tmp"/safetrain-*.whl "git+file://$(CURDIR)"; do \
		echo "$$package"; \
		$$pip install --no-compile "$$package"; \
		TUTORIAL_VENV="$$tmp/venv" $(BIN)/python -m pytest -q tests/test_tutorial.py; \
		$$pip uninstall --yes safetrain; \
	done

# The loaders again, with the lhotse that icefall's guide installs. LHOTSE2 may be any requirement that pip takes.
test-lhotse2: $(VENV)/.ready
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/lhotse2 "$(LHOTSE2)"
	PYTHONPATH=$(abspath $(VENV))/lhotse2 $(BIN)/python -m pytest -q -n 2 tests/data -k "$(LHOTSE2_TESTS)"

# It uses the environment that has your CUDA torch, and installs nothing. GPUS=2 selects two simulated ones.
test-gpu:
	FRESH_INTERPRETERS=1 $(PYTHON) -m pytest -q --gpus $(GPUS) tests/gpu
	FRESH_INTERPRETERS=1 $(PYTHON) -m benchmarks.gpu --gpus $(GPUS)

# k2 is tied to one torch, so this uses the environment that has your k2, not the venv.
test-icefall:
	@$(PYTHON) -c "import k2, pytest, hypothesis, safetrain" || \
		{ echo "test-icefall needs k2, and safetrain[dev], installed for $(PYTHON). Set PYTHON to choose another."; exit 2; }
	$(PYTHON) -m pytest -q -s --icefall tests/icefall

survey: $(VENV)/.ready
	$(BIN)/python -m tests.icefall.survey

# `make test` fails while this page is stale.
reference: $(VENV)/.ready
	$(BIN)/python -m tests.reference

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
