.PHONY: test-cuda gpu-wheels

# The part of `make test` that checks the CUDA module: compiled and emulated, and on a GPU if there is one.
test-cuda: setup
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n 2 -m "(emulated or gpu) and not slow"

# For `scripts/gpu_check.py --wheels`, on a machine that has torch, transformers and pytest but no network.
WHEELS := build/wheels
WHEELS_PYTHON := 3.12
gpu-wheels: setup
	$(PYTHON) -m pip download --disable-pip-version-check -q --only-binary=:all: --python-version $(WHEELS_PYTHON) \
		--implementation cp --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 -d "$(WHEELS)" \
		pydantic platformdirs pybind11 filelock rich xxhash
