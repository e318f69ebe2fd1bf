# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test lint faults bench

# make demo TEXT=book.txt trains on your own file.
demo: $(READY)
	OMP_NUM_THREADS=$$($(BIN)/python -c 'import torch; print(max(1, min(4, torch.get_num_threads() // 2)))') \
	$(BIN)/torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
		examples/train_gpt.py $(if $(TEXT),--text "$$TEXT") $(ARGS)

test: $(READY)
	$(BIN)/pytest -q -n 2 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Plants faults in a copy of the kernels and rules, and checks that the tests catch each.
faults: $(READY)
	$(BIN)/python -m tests.planted_faults

bench: $(READY)-for-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@

# sparseprop is an optional peer: it builds only on x86 with a C++ compiler.
$(READY)-for-bench: $(READY)
	$(BIN)/python -m pip install -e '.[bench]'
	-$(BIN)/python -m pip install --no-deps sparseprop scipy
	touch $@
