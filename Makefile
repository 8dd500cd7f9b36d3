# Every target does its own set-up. All that is needed is Python 3.11 or later, and make.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint interop bench soak clean

demo: .venv/demo.stamp
	$(BIN)/python examples/shop/demo.py

# Most tests wait on real servers, so more workers than cores pay off.
test: .venv/dev.stamp
	$(BIN)/pytest -n 4 --dist loadfile $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

interop: .venv/dev.stamp
	$(BIN)/pytest interop -n 3 $(ARGS)

bench: .venv/dev.stamp .venv/bench.stamp
	.ci/install-nacos --release
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/dev.stamp
	$(BIN)/python -m benchmarks.soak $(ARGS)

clean:
	rm -rf .venv .tools build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
