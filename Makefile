VENV ?= .venv
PYTHON ?= python3
GPUS ?= real
BIN := $(VENV)/bin

.PHONY: demo test lint test-gpu test-icefall survey

demo: $(VENV)/.ready
	$(BIN)/safetrain demo

test: $(VENV)/.ready
	$(BIN)/python -m pytest -q -n 3 --dist worksteal

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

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

# torch is pinned here only. The package itself accepts the torch that a user has.
$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
