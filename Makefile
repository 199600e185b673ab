PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS ?= .venv-peers
LOWEST ?= .venv-lowest

.PHONY: reference demo test test-lowest test-gpu lint bench bench-peers bench-growth soak

demo: $(VENV)/.has-examples
	$(BIN)/pipectl run examples/digits/pipeline.yaml

# Hundreds of tests start a process, and with PYTHONDONTWRITEBYTECODE each would compile the source again.
test: $(VENV)/.has-test
	@$(BIN)/python -m compileall -q pipeline runners
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-lowest: $(LOWEST)/.has-lowest
	$(LOWEST)/bin/pytest tests/formats tests/sinks tests/sources tests/stages/test_images.py $(ARGS)

test-gpu: $(VENV)/.has-test $(VENV)/.has-cuda
	$(BIN)/python -c "import jax; print(jax.devices('cuda'))"
	$(BIN)/pytest -m gpu --require-gpu $(ARGS)
	$(BIN)/python -m benchmarks transfer train photos

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-test
	$(BIN)/python -m benchmarks $(ARGS)

bench-peers: $(PEERS)/.has-peers
	$(PEERS)/bin/python -m benchmarks.peers $(ARGS)

bench-growth: $(VENV)/.has-test
	$(BIN)/python -m benchmarks.growth $(ARGS)

reference: $(VENV)/.has-test
	$(BIN)/python docs/reference/generate.py

soak: $(VENV)/.has-test
	PIPECTL_KILLS=200 $(BIN)/pytest -s tests/resume/test_kills.py tests/resume/test_bucket_kills.py tests/sources/incremental/test_killed_days.py $(ARGS)
	PIPECTL_KILLS=40 $(BIN)/pytest tests/resume/test_routing_kills.py
	PIPECTL_MIX_SEEDS=500 $(BIN)/pytest tests/sources/combining/test_mix_changes.py
	PIPECTL_LANE_SEEDS=1000 $(BIN)/pytest tests/engine/lanes/test_resharding.py

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'pipectl needs Python 3.11 or later: set PYTHON')"
	$(PYTHON) -m venv $(VENV)

$(PEERS)/.has-peers: pyproject.toml benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --editable ".[images]" --requirement benchmarks/peers/requirements.txt
	@touch $@

$(LOWEST)/.has-lowest: pyproject.toml .ci/lowest.py
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python .ci/lowest.py > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install --quiet --editable . --requirement $(LOWEST)/requirements.txt
	@touch $@

.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
