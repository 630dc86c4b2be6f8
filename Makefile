# Every target sets up what it needs, given Python 3.11+, make and git.
PYTHON ?= python3
TOOL := .venv
DEV := .venv-dev
ENGINE := .venv-engine
FORKQ_COMMAND := $(TOOL)/bin/forkq

.DEFAULT_GOAL := help
.PHONY: help wheels check refresh test test-engine test-release lint bench bench-gpu

help: ## Show this list
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' Makefile | awk -F'|' '{ printf "make %-12s %s\n", $$1, $$2 }'

wheels: $(TOOL)/.ready ## Build patched wheels into dist/ (SERIES=vllm/0.28.0 ARGS="--platform aarch64")
	$(FORKQ_COMMAND) wheels $(SERIES) $(ARGS)

check: $(TOOL)/.ready ## Verify that every series applies fuzz-free and is sound
	$(FORKQ_COMMAND) check $(SERIES) $(ARGS)

refresh: $(TOOL)/.ready ## Carry a series to another release (FROM=vllm/0.35.0 TO=latest)
	$(FORKQ_COMMAND) refresh $(FROM) $(if $(TO),--to $(TO)) $(ARGS)

test: $(DEV)/.ready ## Test the tool and the kernels; needs no engine
	$(DEV)/bin/pytest $(ARGS)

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

$(TOOL)/.ready: pyproject.toml
	$(PYTHON) -m venv $(TOOL)
	$(TOOL)/bin/pip install --quiet --editable .
	touch $@

$(DEV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet --editable '.[dev]'
	touch $@

# The dependencies of the newest pinned vLLM, without vLLM: the tests install each engine from its built wheel.
$(ENGINE)/.ready: tests/engine/requirements.txt $(wildcard series/vllm/*/pin.toml) | $(DEV)/.ready
	$(DEV)/bin/uv venv --quiet --allow-existing --python $(DEV)/bin/python $(ENGINE)
	$(DEV)/bin/uv pip install --quiet --python $(ENGINE) -r $< vllm==$$(ls series/vllm | sort -V | tail -n 1)
	$(DEV)/bin/uv pip uninstall --quiet --python $(ENGINE) vllm
	touch $@
