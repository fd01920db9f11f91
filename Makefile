PYTHON ?= python3
BIN := .venv/bin

.PHONY: train bench test test-long test-gpu lint

train: .venv/installed
	$(BIN)/python train.py

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.compare $(if $(DATA),--data $(DATA)) $(ARGS)

test: lint
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not long"

test-long: .venv/installed-dev
	$(BIN)/python -m pytest -m long

test-gpu: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# pip would compile the libraries on one core.
define install
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile -r $<
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib || true
	touch $@
endef

.venv/installed: requirements.txt
	$(install)

.venv/installed-dev: requirements-dev.txt requirements.txt
	$(install)
