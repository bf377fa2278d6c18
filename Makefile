PYTHON ?= $(shell cat .python-version)
VENV ?= .venv
EXTRA ?=
BIN := $(VENV)/bin
# Most tests wait for the compiler, so they run side by side.
# MALLOC_TOP_PAD_ stops glibc from giving its memory back after each program.
PYTEST := MALLOC_TOP_PAD_=268435456 $(BIN)/pytest -n auto --maxprocesses=4
UV := .tools/bin/uv

.PHONY: install demo test test-slow lint lock reference docs benchmark benchmark-all \
	benchmark-gpu benchmark-compiled

# uv does nothing when the environment already matches the lock file. Unlike pip, it compiles no
# bytecode unless asked, which costs seconds in each process that cannot write its own.
install: $(UV)
	@UV_PROJECT_ENVIRONMENT=$(VENV) $(UV) sync --quiet --frozen --inexact --compile-bytecode \
		--python $(PYTHON) $(EXTRA:%=--extra %)
	@$(BIN)/python -m compileall -q fljax

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv

demo: install
	$(BIN)/python experiments/demo.py

test: install
	$(PYTEST) --dist=loadfile -m "not slow"

test-slow: install
	$(PYTEST) --dist=worksteal -m "slow and not optimised"
	$(PYTEST) --dist=worksteal -m "slow and optimised"

lint: install
	$(UV) lock --quiet --check
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

lock: $(UV)
	$(UV) lock

reference: install
	$(BIN)/python docs/reference.py

# A link to a missing page or heading fails the build.
docs: install
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir=docs . site
	cp site/README.html site/index.html

benchmark: install .venv-torch/peers
	$(BIN)/python -m benchmarks.local_training --peer=.venv-torch/bin/python
	$(BIN)/python -m benchmarks.start
	$(BIN)/python -m benchmarks.text --peer=.venv-torch/bin/python
	$(BIN)/python -m benchmarks.inversion --peer=.venv-torch/bin/python
	$(BIN)/python -m benchmarks.rules --peer=.venv-torch/bin/python
	$(BIN)/python -m benchmarks.later_rules
	$(BIN)/python -m benchmarks.model_rules --peer=.venv-torch/bin/python
	$(BIN)/python -m benchmarks.sweep --peer=.venv-torch/bin/python
	$(BIN)/python -m benchmarks.report

benchmark-all: install .venv-pfl/peers
	$(BIN)/python -m benchmarks.everything --peer=.venv-pfl/bin/python

# Without a GPU it runs scaled down.
benchmark-gpu: install .venv-torch/peers
	$(BIN)/python -m benchmarks.gpu --peer=.venv-torch/bin/python

# It needs no GPU, but XLA's compiler for one.
benchmark-compiled:
	@$(MAKE) --no-print-directory install EXTRA=cuda12 VENV=.venv-cuda
	TF_CPP_MIN_LOG_LEVEL=3 .venv-cuda/bin/python -m benchmarks.compiled $(ARGS)

.venv-torch/peers: PEERS := --python $(PYTHON)
# pfl does not install on a later Python.
.venv-pfl/peers: PEERS := --python 3.12
.venv-pfl/peers: PFL := pfl==0.6.0
.venv-%/peers: Makefile | $(UV)
	$(UV) venv --quiet --clear $(PEERS) $(@D)
	$(UV) pip install --quiet --python $(@D) torch==2.16.0 numpy scipy safetensors $(PFL)
	$(UV) pip install --quiet --python $(@D) --no-deps byzfl==0.0.11 flwr==1.47.0
	touch $@
