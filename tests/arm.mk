# The kernels' tests on emulated AArch64: see docs/arm.md. PyPI's torch for it brings its CUDA libraries: 5 GB, once.
ARM := .venv-arm
# Armv8.2 with the dot products, and Armv8.0.
ARM_CPUS := neoverse-n1 cortex-a53
ARM_MODELS := $(foreach family,gpt2 llama bert olmoe,$(addprefix $(family)-,fp32 fp16 bf16 int8 int4))
ARM_TESTS := tests/arm tests/ops tests/nn tests/weights \
	$(ARM_MODELS:%="tests/families/test_families.py::test_every_dtype_scores_and_generates[%-neon]") \
	tests/engine/test_scheduler.py::test_random_schedules_give_the_same_bits

.PHONY: test-arm

$(ARM)/.installed: pyproject.toml tests/arm/install.sh tests/arm/python
	rm -rf $(ARM)
	tests/arm/install.sh $(ARM) "$(TORCH)" pytest hypothesis
	touch $@

test-arm: $(ARM)/.installed
	for cpu in $(ARM_CPUS); do \
		QEMU_CPU=$$cpu OMP_NUM_THREADS=1 $(ARM)/usr/bin/python -m pytest -k neon $(ARM_TESTS) || exit; \
	done
