PYTHON ?= python$(shell cat .python-version)
BIN := $(CURDIR)/.venv/bin

.PHONY: setup demo test test-long test-fast lint pins

setup: .venv/installed

.venv/installed: requirements.txt setup.cfg
	$(PYTHON) -m venv --clear .venv
	"$(BIN)/pip" install --quiet --no-deps -r requirements.txt
	"$(BIN)/pip" install --quiet --no-deps --no-build-isolation -e .
	touch $@

# In a folder of its own, so that it neither reads nor replaces your data.
demo: setup
	mkdir -p demo
	cd demo && "$(BIN)/feedbench" run --dataset text images --time-budget 2m

# Two lanes of tests that time nothing, and then those that need the cores to themselves.
LOADERS := $(wildcard $(addprefix tests/integration/test_,loaders*.py own_loaders.py pitfalls.py scripts.py storage.py))
ALONE := $(wildcard $(addprefix tests/integration/test_,doctor.py run.py windows.py *_timed.py))
OTHERS := $(filter-out $(LOADERS) $(ALONE),$(wildcard tests/integration/test_*.py))
PYTEST := "$(BIN)/pytest" -m "not long"
test: setup
	$(PYTEST) tests/unit $(OTHERS) & others=$$!; $(PYTEST) $(LOADERS); loaders=$$?; wait $$others && [ $$loaders = 0 ]
	$(PYTEST) $(ALONE) tests/cluster

test-long: setup
	"$(BIN)/pytest" -m long

# No Ray.
test-fast: setup
	"$(BIN)/pytest" tests/unit

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

# Needs uv. Versions that are already pinned stay, unless setup.cfg rules them out.
pins:
	uv pip compile setup.cfg --all-extras --universal --python-version 3.14 --no-header --no-annotate -q -o requirements.txt
	echo mosaicml-streaming==0.13.0 >>requirements.txt
