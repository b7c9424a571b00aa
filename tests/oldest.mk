# The tests on the oldest supported stack. PyPI's torch 2.11 brings its CUDA libraries: several GB, once.
OLDEST := .venv-oldest
OLDEST_STACK := "torch==2.11.*" "transformers==5.17.*"

.PHONY: test-oldest test-all

$(OLDEST)/.installed: pyproject.toml tests/oldest.mk
	python3 -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --disable-pip-version-check -q $(OLDEST_STACK) -e ".[test]"
	touch $@

test-oldest: $(OLDEST)/.installed
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest -n 2

test-all: test test-oldest
