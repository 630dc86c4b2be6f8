# Every target sets up what it needs, given Python 3.11+, make and git.
PYTHON ?= python3
TOOL := .venv
TEST := .venv-test
DEV := .venv-dev
ENGINE := .venv-engine
FORKQ_COMMAND := $(TOOL)/bin/forkq
NEWEST_VLLM = $(shell ls series/vllm | grep "^[0-9]" | sort -V | tail -n 1)
BENCH ?= int8_head_accuracy int8_head int8_head_serve main_proj wo_projection exl3 exl3_engine

.DEFAULT_GOAL := help
.PHONY: help wheels check refresh test test-tool test-kernels test-engine test-release lint bench bench-gpu

help: ## Show this list
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' Makefile | awk -F'|' '{ printf "make %-13s %s\n", $$1, $$2 }'

wheels: $(TOOL)/.ready ## Build patched wheels into dist/ (SERIES=vllm/0.28.0 PROFILE=exl3 ARGS="--platform aarch64")
	$(FORKQ_COMMAND) wheels $(SERIES) $(if $(PROFILE),--profile $(PROFILE)) $(ARGS)

check: $(TOOL)/.ready ## Verify that every series applies fuzz-free and is sound
	$(FORKQ_COMMAND) check $(SERIES) $(if $(PROFILE),--profile $(PROFILE)) $(ARGS)

refresh: $(TOOL)/.ready ## Carry a series to another release (FROM=vllm/0.35.0 TO=latest)
	$(FORKQ_COMMAND) refresh $(FROM) $(if $(TO),--to $(TO)) $(ARGS)

test: $(DEV)/.ready ## Test the tool and the kernels; needs no engine
	$(DEV)/bin/pytest $(ARGS)

test-tool: $(TEST)/.ready ## Test the tool alone; needs no torch
	$(TEST)/bin/pytest tests/tool $(ARGS)

test-kernels: $(DEV)/.ready ## Test the kernels alone
	$(DEV)/bin/pytest tests/kernels $(ARGS)

test-engine: $(DEV)/.ready $(ENGINE)/.ready ## Test the patches in the real engines, from the built wheels
	$(DEV)/bin/pytest tests/engine $(ARGS)

test-release: $(DEV)/.ready ## Test the tool on the real releases, and installed as users install it
	$(DEV)/bin/pytest tests/release $(ARGS)

lint: $(DEV)/.ready ## Run ruff and mypy
	$(DEV)/bin/ruff check
	$(DEV)/bin/ruff format --check
	$(DEV)/bin/mypy

bench: $(DEV)/.ready ## Time the commands
	$(DEV)/bin/python -m bench.tool $(ARGS)

# -P keeps kernels/ off the path, where it would hide the package of that name that Transformers imports.
bench-gpu: ## Time the kernels beside their peers (BENCH=exl3; GPU_PYTHON=python3 uses an engine that you installed)
ifdef GPU_PYTHON
	@$(GPU_PYTHON) -c 'import torch, triton; assert torch.cuda.is_available()' 2>/dev/null || \
		{ echo "GPU_PYTHON=$(GPU_PYTHON) needs Triton and a torch that finds a GPU. Name the engine's Python." >&2; exit 1; }
else
	@nvidia-smi -L 2>/dev/null || { echo "make bench-gpu needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 1; }
	$(MAKE) $(ENGINE)/.ready
	$(DEV)/bin/forkq wheels vllm --out $(ENGINE)/dist
	$(DEV)/bin/uv pip install --quiet --python $(ENGINE) --no-deps --reinstall --target $(ENGINE)/bench \
		$(ENGINE)/dist/vllm-$(NEWEST_VLLM)+*.whl
endif
	status=0; for name in $(BENCH); do \
		PYTHONPATH=tools$(if $(GPU_PYTHON),$${PYTHONPATH:+:$$PYTHONPATH},:$(ENGINE)/bench) \
		$(or $(GPU_PYTHON),$(ENGINE)/bin/python) -P -m bench.$$name || status=1; \
	done; exit $$status

$(TOOL)/.ready: pyproject.toml
	$(PYTHON) -m venv $(TOOL)
	$(TOOL)/bin/pip install --quiet --editable .
	touch $@

$(TEST)/.ready: pyproject.toml
	$(PYTHON) -m venv $(TEST)
	$(TEST)/bin/pip install --quiet --editable '.[test]'
	touch $@

$(DEV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet --editable '.[dev]'
	touch $@

# The dependencies of the newest pinned vLLM, without vLLM: the tests install each engine from its built wheel.
$(ENGINE)/.ready: tests/engine/requirements.txt $(wildcard series/vllm/*/pin.toml) | $(DEV)/.ready
	$(DEV)/bin/uv venv --quiet --allow-existing --python $(DEV)/bin/python $(ENGINE)
	$(DEV)/bin/uv pip install --quiet --python $(ENGINE) -r $< vllm==$(NEWEST_VLLM)
	$(DEV)/bin/uv pip uninstall --quiet --python $(ENGINE) vllm
	touch $@
