PYTHON ?= python3
SCALE ?= demo
STORE ?= runs
BIN := .venv/bin
READY := .venv/.ready
PAPER = $(BIN)/python tools/paper.py
# A GROUP in the environment is the user's Unix group, so only the command line's counts.
ONLY := $(if $(filter command line,$(origin GROUP)),$(GROUP))
ONE_THREAD := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

.PHONY: help setup paper publish report test lint test-slow gpu-check bench soak api export notebook clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-10s %s\n", $$1, $$2}' Makefile

setup: $(READY) ## Make .venv from constraints.txt

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; v = sys.version_info[:3]; sys.exit(0 if (3, 11) <= v < (3, 15) and v != (3, 14, 1) else "The pins need Python 3.11 to 3.14, but not 3.14.1: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

paper: $(READY) ## Train and build paper/build/<scale>/paper.pdf  [SCALE=demo|laptop|full] [GROUP=name] [HOURS=0.4] [STORE=folder] [SCHEDULER=address]
	@$(PAPER) paper --scale '$(SCALE)' --group '$(ONLY)' --store '$(STORE)' --scheduler '$(SCHEDULER)' $(if $(HOURS),--hours '$(HOURS)')

publish: $(READY) ## Copy the results of `make paper` to paper/results/<scale>, to be committed  [SCALE=laptop]
	@$(PAPER) publish --scale '$(SCALE)'

report: $(READY) ## Build the PDF from paper/results/<scale>, with no data and no training  [SCALE=laptop]
	@$(PAPER) report --scale '$(SCALE)'

publish report: SCALE = laptop

test: lint ## Lint, then run the notebooks' tests and pytest
	$(ONE_THREAD) $(BIN)/nbdev_test --n_workers 2 --do_print
	$(ONE_THREAD) $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: $(READY) ## ruff, mypy, import-linter, and the checks that the export and docs/api.md are current
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/ruff check --isolated --select F821 flatspeed
	$(BIN)/python tools/notebooks.py check
	$(BIN)/python tools/reference.py check
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

test-slow: $(READY) ## Tests that download a model, build a large one, or install the package
	$(ONE_THREAD) $(BIN)/pytest -m slow --numprocesses 2 --dist worksteal

bench: $(READY) ## Time each row beside its baseline, into paper/build/bench.csv  [ROWS="name ..."]
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python tests/bench/run.py $(ROWS)

gpu-check: $(READY) ## The CUDA tests and the group-cuda benchmark
	$(BIN)/pytest -m cuda
	$(BIN)/python tests/bench/run.py group-cuda

soak: $(READY) ## Kill sweeps at random moments, and compare with an undisturbed one  [KILLS=100]
	$(BIN)/python tests/soak.py $(KILLS)

api: $(READY) ## Write docs/api.md from the docstrings
	$(BIN)/python tools/reference.py

export: $(READY) ## Export every notebook to flatspeed/
	$(BIN)/nbdev_export

notebook: $(READY) ## Format, export, run and clean notebooks, keeping their outputs  NB="nbs/..."
	$(BIN)/ruff format --quiet $(NB)
	$(BIN)/python tools/notebooks.py run $(NB)

clean: ## Remove what the paper and the package build; stored runs stay
	rm -rf paper/build build dist
