PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

.PHONY: setup demo test test-fast lint pins

setup: .venv/installed

.venv/installed: requirements.txt setup.cfg
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet --no-deps -r requirements.txt
	"$(BIN)/pip" install --quiet --no-deps --no-build-isolation -e .
	touch $@

# In a folder of its own, so that it neither reads nor replaces your data.
demo: setup
	mkdir -p demo
	cd demo && "$(BIN)/feedbench" run --dataset text images --time-budget 2m

# The audits time nothing, so the unit tests run beside them. The rest needs the cores to itself.
AUDITS := $(addprefix tests/integration/test_,loaders.py own_loaders.py pitfalls.py troubles.py)
test: setup
	"$(BIN)/pytest" tests/unit & unit=$$!; "$(BIN)/pytest" $(AUDITS); audits=$$?; wait $$unit && [ $$audits = 0 ]
	"$(BIN)/pytest" tests/integration tests/cluster $(addprefix --ignore=,$(AUDITS))

# No Ray.
test-fast: setup
	"$(BIN)/pytest" tests/unit

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

# Needs uv. Versions that are already pinned stay, unless setup.cfg rules them out.
pins:
	uv pip compile setup.cfg --extra dev --universal --python-version 3.11 --no-header --no-annotate -q -o requirements.txt
