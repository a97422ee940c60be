VENV ?= .venv
PYTHON ?= python3
GPUS ?= real
LHOTSE2 ?= lhotse==2.0.0a7
LHOTSE2_TESTS ?= indexed or shar-2-False or stateful-2-False or draws_one_batch or twice_on_purpose
# torch is pinned here only. The package itself accepts the torch that a user has.
TORCH := torch==2.13.0
BIN := $(VENV)/bin
# Each is PYTHON-TORCH.
VERSIONS ?= 3.10-2.1.2 3.12-2.7.1 3.13-2.14.1 3.14-2.10.0
QUICK_TESTS := tests/oracle tests/run/test_rewrite.py tests/checkpoint/test_formats.py \
	tests/state/test_dataset_variables.py \
	tests/diagnose/test_verify.py::test_a_decorated_recipe_with_loader_workers_and_bad_cuts_of_its_own
VERSION_TESTS ?= $(QUICK_TESTS) tests/run/test_skip.py tests/run/test_api.py tests/run/test_split.py \
	tests/checkpoint/test_epoch_loop.py

.PHONY: demo test test-all lint test-install test-lhotse2 test-gpu test-icefall test-versions test-newest survey reference

demo: $(VENV)/.ready
	$(BIN)/safetrain demo

test: $(VENV)/.ready
	$(BIN)/python -m pytest -q -n 3 --dist worksteal -m "not slow"

test-all: test
	$(BIN)/python -m pytest -q -n 3 --dist worksteal -m slow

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

# The oldest, a middle and the newest Python and torch, from conda-forge's CPU builds. It needs micromamba.
test-versions: $(VERSIONS:%=test-version-%)

# The part of that which CI runs.
test-newest:
	$(MAKE) test-version-$(lastword $(VERSIONS)) VERSION_TESTS="$(QUICK_TESTS)"

test-version-%: $(VENV)/versions/%/.ready
	$(VENV)/versions/$*/bin/python -m pytest -q -n 3 --dist worksteal $(VERSION_TESTS)

.PRECIOUS: $(VENV)/versions/%/.ready
$(VENV)/versions/%/.ready: pyproject.toml
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels --channel conda-forge \
		pip python=$(subst -, pytorch-cpu=,$*)
	$(@D)/bin/pip install --quiet --editable ".[test]"
	touch $@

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
