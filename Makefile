# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
OLDEST_TORCH := torch==$(shell sed -n 's/^ *"torch>=\(.*\)",/\1/p' pyproject.toml).0
CPU_TORCH ?= torch==2.13.0+cpu

.PHONY: demo generate round-trip finetune test test-quick test-paths test-oldest test-cpu test-openmpi compatibility model-types optimizers opinfo fuzz lint faults untrained bench bench-links bench-topk bench-pipeline bench-ranks bench-text bench-images bench-tickets bench-pretrained bench-classifier bench-memory bench-loading bench-lora bench-eight-bit bench-finetune predictions gpu

# make demo TEXT=book.txt trains on your own file.
demo: $(READY)
	OMP_NUM_THREADS=$$($(BIN)/python -c 'import torch; print(max(1, min(4, torch.get_num_threads() // 2)))') \
	$(BIN)/torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
		examples/train_gpt.py $(if $(TEXT),--text "$$TEXT") $(ARGS)

generate: $(READY)-for-examples
	$(BIN)/python examples/generate_pruned.py $(ARGS)

round-trip: $(READY)-for-examples
	$(BIN)/python examples/round_trip.py $(if $(TEXT),--text "$$TEXT") $(ARGS)

finetune: $(READY)-for-examples
	$(BIN)/python examples/finetune_distilgpt2.py $(if $(TEXT),--text "$$TEXT") $(ARGS)

# Two workers share the cores, so a waiting thread must not spin. pip compiles no bytecode here, and the
# tests start many processes, so the first to import a module must be allowed to cache it.
PYTEST := OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 2 --dist worksteal

test: $(READY)-for-dev
	$(PYTEST) $(ARGS)

# About a minute: a tenth of the examples, and no test marked slow (see tests/marks.py). The paths below are
# not even imported: their tests need ranks, trainers or a compiler, or take long to shrink a failure.
NOT_QUICK := benchmarks compatibility distributed integrations pipeline triton_kernels \
	project/test_docs.py project/test_examples.py tensor/test_state_machine.py

test-quick: $(READY)-for-dev
	$(PYTEST) -m 'not slow' --hypothesis-profile=quick $(NOT_QUICK:%=--ignore=tests/%) $(ARGS)

# The kernels' tests, with the instructions of each older kind of x86 CPU.
test-paths: $(READY)-for-dev
	$(BIN)/python -m tests.backends.vector_paths

test-oldest:
	$(MAKE) test VENV=.venv-oldest TORCH='$(OLDEST_TORCH)'

# On Linux, give pip the index of PyTorch's CPU builds in PIP_EXTRA_INDEX_URL. A torchvision built for CUDA
# does not import beside such a build: then it goes, and the timm tests are skipped.
test-cpu:
	$(MAKE) .venv-cpu/.ready-for-dev VENV=.venv-cpu TORCH='$(CPU_TORCH)'
	.venv-cpu/bin/python -m pip uninstall -qy triton
	.venv-cpu/bin/python -c 'import torchvision' 2>/dev/null || .venv-cpu/bin/python -m pip uninstall -qy torchvision timm
	$(MAKE) test VENV=.venv-cpu TORCH='$(CPU_TORCH)'

# The tests that start MPI ranks, under the machine's Open MPI. OPENMPI=/opt/openmpi names one off the PATH.
test-openmpi: $(READY)-for-dev
	OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= $(BIN)/python -m tests.open_mpi $(ARGS)

# Every row of the table in docs/compatibility.md, with the libraries that the suite leaves out. They get a
# venv of their own, since accelerate acts differently once DeepSpeed is installed.
compatibility:
	$(MAKE) .venv-compatibility/.ready-for-compatibility VENV=.venv-compatibility
	OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= ALL_COMPATIBILITY_ROWS=1 .venv-compatibility/bin/pytest -q tests/compatibility $(ARGS)

# `sparsetensor prune` on a tiny model of each causal language model type of transformers. ARGS="llama gpt2".
model-types: $(READY)-for-dev
	$(BIN)/python -m tests.cli.model_types $(ARGS)

# Every optimizer of torch, timm and bitsandbytes under OnValues, HostOffload and FSDP2. The suite runs some.
optimizers: $(READY)-for-dev
	OMP_WAIT_POLICY=PASSIVE ALL_OPTIMIZERS=1 $(BIN)/pytest -q -s tests/optim/test_sweep.py $(ARGS)

# All of PyTorch's operator samples. The suite runs a few of each operator's.
opinfo: $(READY)-for-dev
	$(BIN)/python -m tests.opinfo $(ARGS)

# Mutated files for every reader, with a new seed. The suite tries a few hundred. ARGS="--cases N --seed N".
fuzz: $(READY)-for-dev
	$(BIN)/python -m tests.files.fuzz $(ARGS)

lint: $(READY)-for-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Plants faults in a copy of the kernels and rules, and checks that the tests catch each.
faults: $(READY)-for-dev
	$(BIN)/python -m tests.planted_faults

# Undoes the packed model's steps in every equivalence test, and checks that each then fails.
untrained: $(READY)-for-dev
	$(PYTEST) -m equivalence --untrained --hypothesis-profile=first-failure $(ARGS)

# sparseprop is an optional peer: it builds only on x86 with a C++ compiler.
bench: $(READY)-for-bench
	-$(BIN)/python -m pip install -q --no-deps sparseprop scipy
	$(BIN)/python -m benchmarks $(ARGS)

# A borrowed GPU machine may have no network. So if $(PYTHON) has torch, it runs with what it has.
gpu:
	@if $(PYTHON) -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'; \
	then $(PYTHON) -m benchmarks.gpu $(ARGS); \
	else $(MAKE) $(READY)-for-dev && $(BIN)/python -m benchmarks.gpu $(ARGS); fi

bench-links: $(READY)-for-plots
	$(BIN)/python -m benchmarks.links $(ARGS)

bench-topk: $(READY)-for-plots
	$(BIN)/python -m benchmarks.topk_accuracy $(ARGS)

bench-pipeline: $(READY)-for-bench
	$(BIN)/python -m benchmarks.pipelines $(ARGS)

bench-ranks: $(READY)-for-dev
	$(BIN)/python -m benchmarks.across_ranks $(ARGS)

bench-finetune: $(READY)-for-examples $(READY)-for-plots
	$(BIN)/python -m benchmarks.finetune $(ARGS)

predictions: $(READY)-for-plots
	$(BIN)/python -m benchmarks.published $(ARGS)

# make bench-pretrained ARGS="--text valid.txt --eval-text test.txt"
bench-pretrained: $(READY)-for-bench
	$(BIN)/python -m benchmarks.masks.pretrained $(ARGS)

bench-classifier bench-memory: bench-%: $(READY)-for-examples $(READY)-for-plots
	$(BIN)/python -m benchmarks.masks.$* $(ARGS)

# make bench-eight-bit ARGS="--text valid.txt --eval-text test.txt"
bench-loading bench-lora bench-eight-bit: bench-%: $(READY)-for-examples $(READY)-for-plots
	$(BIN)/python -m benchmarks.round_trip.$(subst -,_,$*) $(ARGS)

bench-text bench-images bench-tickets: bench-%: $(READY)-for-plots
	$(BIN)/python -m benchmarks.masks.$* $(ARGS)

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile -e . $(TORCH)
	touch $@

$(READY)-for-%: $(READY)
	$(BIN)/python -m pip install --no-compile -e '.[$*]' $(TORCH)
	touch $@
