# Every target sets up what it needs in $(VENV). `make help` prints the comments that start with ##.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# Two workers share the cores, so a waiting thread must not spin. pip compiles no bytecode here, and the
# tests start many processes, so the first one to import a module must be allowed to cache it.
TEST_ENV := OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE=
PYTEST := $(TEST_ENV) $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: help demo example test test-all lint fuzz faults check bench gpu

help: ## List these targets. Most take options as ARGS="..."
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-9s %s\n", $$1, $$2 }' Makefile

demo: $(READY) ## Train a small GPT on two ranks, dense and at 80% sparsity. TEXT=book.txt uses your file
	OMP_NUM_THREADS=$$($(BIN)/python -c 'import torch; print(max(1, min(4, torch.get_num_threads() // 2)))') \
	$(BIN)/torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
		examples/train_gpt.py $(if $(TEXT),--text "$$TEXT") $(ARGS)

example: $(READY)-for-examples ## Run a one-process script of examples/, such as NAME=generate_pruned or NAME=round_trip
	$(BIN)/python examples/$(or $(NAME),$(error Name a script of examples/, as in NAME=round_trip)).py \
		$(if $(TEXT),--text "$$TEXT") $(ARGS)

test: $(READY)-for-dev ## Run the everyday tests. ARGS=tests/tensor runs one folder
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: $(READY)-for-dev ## Run the release checks: all tests, the fuzzer, and the checks opinfo, optimizers and untrained
	$(PYTEST)
	$(MAKE) fuzz check-opinfo check-optimizers check-untrained

lint: $(READY)-for-dev ## Run ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

fuzz: $(READY)-for-dev ## Give mutated files to every reader. ARGS="--cases N --seed N" repeats a run
	$(BIN)/python -m tests.files.fuzz $(ARGS)

faults: $(READY)-for-dev ## Plant faults in a copy of the kernels and rules, and see that the tests catch each
	$(BIN)/python -m tests.planted_faults $(ARGS)

check: ## Run one long check, such as NAME=oldest-torch. CONTRIBUTING.md lists them
	$(MAKE) check-$(or $(NAME),$(error Name a check from CONTRIBUTING.md, as in NAME=opinfo))

# sparseprop is an optional peer, which builds only on x86 with a C++ compiler.
bench: $(READY)-for-bench ## Run a benchmark, such as NAME=links. benchmarks/README.md lists them
	-$(if $(NAME),,$(BIN)/python -m pip install -q --no-deps sparseprop scipy)
	$(BIN)/python -m benchmarks$(if $(NAME),.$(NAME)) $(ARGS)

# A borrowed GPU machine may have no network. So if $(PYTHON) has torch, this runs with what it has.
gpu: ## On a GPU, run the self-check, the tests and the GPU benchmarks
	@if $(PYTHON) -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'; \
	then $(PYTHON) -m benchmarks.gpu $(ARGS); \
	else $(MAKE) $(READY)-for-dev && $(BIN)/python -m benchmarks.gpu $(ARGS); fi

# The checks that `make check NAME=...` runs. CONTRIBUTING.md says what each is for.

check-opinfo: $(READY)-for-dev
	$(BIN)/python -m tests.opinfo $(ARGS)

check-optimizers: $(READY)-for-dev
	$(TEST_ENV) ALL_OPTIMIZERS=1 $(BIN)/pytest -q -s tests/optim/test_sweep.py $(ARGS)

check-untrained: $(READY)-for-dev
	$(PYTEST) -m equivalence --untrained --hypothesis-profile=first-failure $(ARGS)

check-model-types: $(READY)-for-dev
	$(BIN)/python -m tests.cli.model_types $(ARGS)

check-vector-paths: $(READY)-for-dev
	$(BIN)/python -m tests.backends.vector_paths

check-openmpi: $(READY)-for-dev
	$(TEST_ENV) $(BIN)/python -m tests.open_mpi $(ARGS)

# These libraries get a venv of their own, since accelerate acts differently once DeepSpeed is installed.
check-compatibility:
	$(MAKE) .venv-compatibility/.ready-for-compatibility VENV=.venv-compatibility
	$(TEST_ENV) ALL_COMPATIBILITY_ROWS=1 .venv-compatibility/bin/pytest -q tests/compatibility $(ARGS)

OLDEST_TORCH := torch==$(shell sed -n 's/^ *"torch>=\(.*\)",/\1/p' pyproject.toml).0
check-oldest-torch:
	$(MAKE) test VENV=.venv-oldest TORCH='$(OLDEST_TORCH)'

# A torchvision that was built for CUDA does not import beside a CPU build. It is then removed, with timm.
CPU_TORCH ?= torch==2.13.0+cpu
check-cpu-torch:
	$(MAKE) .venv-cpu/.ready-for-dev VENV=.venv-cpu TORCH='$(CPU_TORCH)'
	.venv-cpu/bin/python -m pip uninstall -qy triton
	.venv-cpu/bin/python -c 'import torchvision' 2>/dev/null || .venv-cpu/bin/python -m pip uninstall -qy torchvision timm
	$(MAKE) test VENV=.venv-cpu TORCH='$(CPU_TORCH)'

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile -e . $(TORCH)
	touch $@

$(READY)-for-%: $(READY)
	$(BIN)/python -m pip install --no-compile -e '.[$*]' $(TORCH)
	touch $@
