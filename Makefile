# `make demo` and `make test` each install what they need on a fresh machine.
# `make test PYTHON=/path/to/python` uses an environment of your own, and installs nothing.
VENV := .venv
PYTHON := $(VENV)/bin/python
TORCH := torch==2.13.0
INSTALL := $(VENV)/bin/python -m pip install --disable-pip-version-check --no-compile -q
PYTEST = OMP_NUM_THREADS=1 $(PYTHON) -m pytest

.DEFAULT_GOAL := test
.PHONY: setup demo lint test test-slow figures wheel

ifneq ($(origin PYTHON),command line)
setup: $(VENV)/.installed
demo: $(VENV)/.runnable
wheel: $(VENV)/.buildable
endif

$(VENV)/.runnable: pyproject.toml
	python3 -m venv $(VENV)
	$(INSTALL) "$(TORCH)"
	$(INSTALL) -e .
	touch $@

$(VENV)/.installed: $(VENV)/.runnable
	$(INSTALL) -e ".[test,lint]"
	touch $@

# Compiling needs no torch.
$(VENV)/.buildable: pyproject.toml
	python3 -m venv $(VENV)
	$(INSTALL) "setuptools>=77" "pybind11>=2.13" "ninja>=1.11" "filelock>=3.13" "platformdirs>=4"
	touch $@

demo:
	$(PYTHON) scripts/demo.py

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as lint; lint()"

test: lint
	$(PYTEST) -n 2

test-slow: setup
	$(PYTEST) -m slow

# A wheel in dist/ for this Python and architecture, with every variant of the CPU kernels.
wheel:
	$(PYTHON) -m scripts.make_wheel

# TEXT, if given, is the file of prose to run on. A second run goes on where the first stopped.
figures: setup
	$(PYTHON) -m benchmarks figures $(if $(TEXT),--text "$(TEXT)")

include $(wildcard tests/*.mk tests/cuda/*.mk)
