# Each target makes the environment that it needs. PYTHON must be 3.11 or newer.
PYTHON ?= python3
TORCH := torch==2.13.0
RESULTS := runs/benchmarks

.PHONY: demo test test-gpu lint docs bench bench-recipes

demo: .venv/demo-ready
	.venv/bin/gradstep train acgan

test: .venv/dev-ready
	.venv/bin/pytest --numprocesses=2 --dist=loadfile

test-gpu: .venv/dev-ready
	.venv/bin/pytest -k 'cuda or test_triton.py'

lint: .venv/dev-ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo

# Any warning fails it, such as a dead link or a docstring that does not parse.
docs: .venv/docs-ready
	rm -rf site
	.venv/bin/sphinx-build --quiet --fail-on-warning --conf-dir docs . site

# Writes every table of docs/benchmarks.md, and its chart. It takes about two hours, and 16 GB.
# Its data are Debian's packages dataset-fashion-mnist and bible-kjv.
bench: .venv/bench-ready
	mkdir -p $(RESULTS)
	.venv/bin/python benchmarks/all.py $(RESULTS)/tables.md
	.venv/bin/python benchmarks/chart.py $(RESULTS)/tables.md $(RESULTS)/speed.png

# Trains the recipes for the results in docs/recipes.md. It needs a CPU with bf16 products.
bench-recipes: .venv/bench-ready
	mkdir -p $(RESULTS)
	.venv/bin/python benchmarks/all.py $(RESULTS)/recipes.md --only Recipes

.venv/demo-ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet $(TORCH) --editable '.[recipes]'
	touch $@

# The tests use only timm's optimizers, which do without its torchvision.
.venv/dev-ready: .venv/demo-ready requirements-dev.txt
	.venv/bin/pip install --quiet $(TORCH) --requirement requirements-dev.txt
	.venv/bin/pip install --quiet --no-deps timm==1.1.0
	touch $@

# The API reference imports the frameworks too.
.venv/docs-ready: .venv/dev-ready docs/requirements.txt
	.venv/bin/pip install --quiet $(TORCH) --requirement docs/requirements.txt
	touch $@

.venv/bench-ready: .venv/dev-ready
	.venv/bin/pip install --quiet $(TORCH) heavyball==3.2.1
	.venv/bin/pip install --quiet --no-deps bitsandbytes==0.51.0 torchao==0.18.0
	touch $@
