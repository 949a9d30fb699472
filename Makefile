# Each target makes the environment that it needs. PYTHON must be 3.11 or newer.
PYTHON ?= python3
TORCH := torch==2.13.0
BENCHMARKS ?= step rules statistics_cost iteration interfaces startup scale private \
	replicas backup_workers

.PHONY: demo test test-gpu lint bench

demo: .venv/demo-ready
	.venv/bin/gradstep train acgan

test: .venv/dev-ready
	.venv/bin/pytest

test-gpu: .venv/dev-ready
	.venv/bin/pytest -k 'cuda or test_triton.py'

lint: .venv/dev-ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo

bench: .venv/dev-ready
	for name in $(BENCHMARKS); do .venv/bin/python benchmarks/$$name.py || exit; done

.venv/demo-ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet $(TORCH) --editable '.[recipes]'
	touch $@

.venv/dev-ready: .venv/demo-ready requirements-dev.txt
	.venv/bin/pip install --quiet $(TORCH) --requirement requirements-dev.txt
	touch $@
