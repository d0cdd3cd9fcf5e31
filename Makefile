PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet -c constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile
LINT := $(BIN)/ruff check . && $(BIN)/ruff format --check . && $(BIN)/mypy && $(BIN)/lint-imports
FAST_TESTS := tests/eval/test_intervals.py tests/eval/test_verdict.py tests/train/test_update.py \
  $(patsubst %,tests/mempi/test_%.py,attention bank conversation_hints conversations feedback guide logs objective rewards scheduler sft trials)

.PHONY: install quickstart check test test-all pytest lint bench webarena gem check-extras gpu-check

# make install EXTRAS=serve,openai
install: .venv/.core
	$(if $(EXTRAS),$(INSTALL) -e '.[$(EXTRAS)]')

quickstart: .venv/.core
	$(BIN)/mempi-train spending.max_episodes=1900

# Needs no compiler, browser or sandbox.
check: .venv/.check
	$(LINT)
	$(PYTEST) -m "not variant" $(FAST_TESTS)

# With -j2, the two run side by side.
test: lint pytest

pytest: .venv/.dev webarena gem
	$(PYTEST) -m "not variant"

test-all: lint webarena gem
	$(PYTEST)

lint: .venv/.dev
	$(LINT)

# On an idle machine. Each ends with a line of JSON.
bench: .venv/.dev webarena
	$(BIN)/python eval/benchmarks/train_step.py
	$(BIN)/python eval/benchmarks/train_step.py --trl-rows 1
	$(BIN)/python eval/benchmarks/train_step.py --prompt-tokens 32 --hints 3
	set -e; for name in episode_table learner_time log_reading pilots long_prompts feedback_load miniwob_speed concurrency latency scaling retrieval soak webarena_replicas ray_nodes serving; do $(BIN)/python eval/benchmarks/$$name.py; done

# Resolves all the extras together, and so each alone, for Linux. It reads the packages' metadata, and installs none.
check-extras: .venv-uv/.done
	set -e; for python in 3.11 3.12; do \
	  .venv-uv/bin/uv pip compile --quiet pyproject.toml --all-extras -c constraints.txt \
	    --python-version $$python --python-platform x86_64-manylinux_2_34 >/dev/null; \
	done
	@echo "Every extra resolves with constraints.txt."

# Installs nothing. It runs under PYTHON if you give one, and otherwise in .venv if that exists.
gpu-check:
	@$(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON)) -m mempi.gpu_check $(ARGS)

webarena: .venv-webarena/.done

gem: .venv-gem/.done

.venv/.core: pyproject.toml constraints.txt
	@echo "Installing mempi into .venv; this takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

.venv/.check: .venv/.core
	$(INSTALL) -e '.[dev,mcp,openai,serve]'
	touch $@

.venv/.dev: .venv/.core
	@echo "Installing the extras; ALFWorld compiles a planner, which takes a few minutes."
	$(INSTALL) -e '.[dev,alfworld,crafter,deepspeed,embedding,gepa,gguf,math,mcp,mem0,openai,openenv,ray,serve,slurm,terminal,textworld,textworld-express,wandb,web,workarena]'
	touch $@

.venv-uv/.done:
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv
	touch $@

# WebArena's dependencies conflict with mempi's, so its workers get an interpreter of their own.
.venv-webarena/.done:
	$(PYTHON) -m venv .venv-webarena
	.venv-webarena/bin/pip install --quiet browsergym-webarena==0.14.3 browsergym-miniwob==0.14.3 miniwob==1.1.0
	touch $@

# GEM needs another ANTLR than Hydra does.
.venv-gem/.done:
	$(PYTHON) -m venv .venv-gem
	.venv-gem/bin/pip install --quiet gem-llm==0.1.0 gymnasium==1.4.0
	touch $@
