PYTHON ?= python3
BIN := .venv/bin
DEMO_BIN := .venv-demo/bin
DEMO_IMAGES := astronaut.png chelsea.png coffee.png motorcycle_left.png rocket.jpg
SKIMAGE = $(shell $(DEMO_BIN)/python -c 'import skimage.data; print(skimage.data.data_dir)')

.PHONY: demo test test-unit lint

demo: .venv-demo/installed
	$(DEMO_BIN)/kindof predict $(foreach image,$(DEMO_IMAGES),"$(SKIMAGE)/$(image)") --out runs/demo --overwrite

test: .venv/installed
	$(BIN)/python -m compileall -q src  # for the many subprocesses, even with PYTHONDONTWRITEBYTECODE
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test-unit: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/unit

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	$(DEMO_BIN)/python -m pip install --quiet --editable . scikit-image
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
