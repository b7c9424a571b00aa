"""Clones a model for trial runs, since an unknown forward may change its modules, and makes small inputs for it."""

import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig

from ..inputs import Request, image_shape, spectrogram_shape
from ..patching.replacement import InstanceMethod

_PROBE_LENGTH = 8
_ORDINARY_IDS = 64  # Image and audio placeholder tokens, which a model would count, have higher ids.
_MAX_IMAGE_SIZE = 600  # SAM's 1,024 pixels a side would take gigabytes.
_REMOVED = object()


@contextmanager
def running(device: torch.device) -> Iterator[None]:
    """Run without gradients or warnings and with a fixed seed, and leave torch's generators as they were."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(0)
        yield


def random_ids(vocab_size: int, rows: int, length: int) -> torch.Tensor:
    return torch.randint(vocab_size, (rows, length), generator=torch.Generator().manual_seed(0), device="cpu")


def without_cache(model: Any) -> dict[str, Any]:
    return {"use_cache": False} if "use_cache" in inspect.signature(type(model).forward).parameters else {}


def probes(model: Any) -> Iterator[Request]:
    """Yield inputs that the model may accept, the likeliest first."""
    config, parameters = model.config, inspect.signature(type(model).forward).parameters
    ids = 3 + random_ids(
        min(_ORDINARY_IDS, getattr(config.get_text_config(), "vocab_size", None) or 4) - 3 or 1, 1, _PROBE_LENGTH
    )
    generator, image = torch.Generator().manual_seed(0), image_shape(config)
    shapes = {"pixel_values": image} if max(image[2:]) <= _MAX_IMAGE_SIZE else {}
    shapes["input_values"] = 1, 4000
    if spectrogram := spectrogram_shape(config):
        shapes["input_features"] = spectrogram
    decoder = {"decoder_input_ids": ids} if getattr(config, "is_encoder_decoder", False) else {}
    for input_names in ["input_ids"], ["input_ids", "pixel_values"], *([name] for name in shapes):
        if all(name in parameters and name in ("input_ids", *shapes) for name in input_names):
            noise_shapes = {name: shapes[name] for name in input_names if name in shapes}
            noise = {
                name: torch.randn(shape, generator=generator, device="cpu") for name, shape in noise_shapes.items()
            }
            yield dict.fromkeys(input_names, ids) | noise | decoder


def copy(model: Any, shared: Mapping[Any, Any], cast: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    """Return a clone of the model without the user's hooks or our methods. `shared` maps some parameters to their
    replacements, and `cast` copies the other tensors."""
    memo: dict[int, Any] = {id(old): new for old, new in shared.items()}
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if id(tensor) not in memo:
            values = cast(name, tensor)
            memo[id(tensor)] = torch.nn.Parameter(values, False) if isinstance(tensor, torch.nn.Parameter) else values
    for module in model.modules():
        memo |= {id(value): copied for value in vars(module).values() if (copied := _copy_attribute(value)) is not None}
        memo |= {id(hooks): _library_hooks(hooks) for hooks in (module._forward_hooks, module._forward_pre_hooks)}
    clone = deepcopy(model, memo)
    for module in clone.modules():
        for name in [name for name, value in vars(module).items() if value is _REMOVED]:
            delattr(module, name)
    return clone


def _copy_attribute(value: Any) -> Any:
    """Return what a module's attribute becomes in the copy, or None to leave that to `deepcopy`."""
    if type(value) in (dict, OrderedDict, set) and not value:  # Each module has a dozen, which are slow to copy.
        return type(value)()
    if isinstance(value, torch.Tensor):
        return value.detach() if value.grad_fn else None
    if isinstance(value, InstanceMethod):
        return _REMOVED
    # Anything else that the user has attached, such as a lock or a file, may not be copyable, and is shared.
    copyable = callable(value) or isinstance(value, dict | list | tuple | set | PreTrainedConfig | GenerationConfig)
    return None if copyable else value


def _library_hooks(hooks: Mapping[int, Any]) -> OrderedDict[int, Any]:
    """Return the hooks with which pruning and the old weight norm compute a weight, or transformers keeps outputs."""
    prefixes = "torch.nn.utils", "transformers."
    return OrderedDict(item for item in hooks.items() if getattr(item[1], "__module__", "").startswith(prefixes))
