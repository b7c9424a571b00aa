"""The back ends on which every family runs. The lesser instruction sets share their source with the best one."""

import pytest

from inference import env
from inference.build import cpu_recipe

from ..conftest import BACKENDS

MAIN = [cpu_recipe.instruction_set(env.read()), *(name for name in BACKENDS if name not in env.ISAS)]
on_main_backends = pytest.mark.parametrize("device", MAIN, indirect=True)
on_torch = pytest.mark.parametrize("device", ["torch"], indirect=True)

# Relative error of a tiny model's logits against the stock model in fp32.
TOLERANCE = {"fp32": 1e-5, "fp16": 3e-3, "bf16": 3e-2, "int8": 5e-2, "int4": 0.4}
