PYTHON ?= python3
VENV ?= .venv

.PHONY: train test lint

train: $(VENV)/.installed
	$(VENV)/bin/python -m jaxsyn.train

test: $(VENV)/.installed-test
	$(VENV)/bin/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.installed-test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install -e .
	touch $@

$(VENV)/.installed-test: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install -e '.[test]'
	touch $@ $(VENV)/.installed
