"""Checks before conversion that the modules which our kernels will skip do only the stock arithmetic."""

import copy
import re
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

from ...families.family import Family, UnsupportedModel
from ...spec import MlpSpec
from ...weights.entries import HEAD, Entry
from ...weights.joined import is_plain
from ..patching import stock_code
from ..patching.call_graph import FunctionRef
from ..patching.watch import HARMLESS_ATTRIBUTES
from ..skeleton import EDIT_ADVICE, rebuild_from_config, stock_class
from .source import module_at

# The families read these from the modules themselves. Under eager attention `is_causal` is unused.
_READ_FROM_MODULES = re.compile(r"inv_freq|inv_timescales|attention_scaling|embed_scale|padding_idx|is_causal")
# Counts, limits and choices between equivalent computations. They go stale when layers or tables are truncated.
_NO_EFFECT = re.compile(
    r"vocab_size|layer_id|n_layers|max_(seq_len|\w*positions)|upcast_attn|pretraining_tp|slow_but_exact"
    r"|num_batches_tracked|^momentum$"
)
_STOCK_ACTIVATIONS = {"none": "linear", "gelu_tanh": "gelu_pytorch_tanh"}
_CONVOLUTION_SETTINGS = ("stride", "padding", "dilation", "padding_mode")
_ACTIVATION_FIELDS = ("act", "act_fn", "activation", "activation_fn", "gelu_impl")


def check_code(model: Any, family: Family) -> None:
    fused = [module for path, module in model.base_model.named_modules(remove_duplicate=False) if family.fuses(path)]
    skipped = {*fused, model.get_output_embeddings(), model.base_model if family.wrapper else None}
    configs = (vars(module)["config"] for module in fused if "config" in vars(module))
    if function := next(filter(None, map(stock_code.foreign_function, configs)), None):
        raise UnsupportedModel(f"Our kernels would skip {function}. Load the model with one of transformers' own.")
    function_refs = {cls: stock_code.function_refs(cls) for cls in {*map(type, skipped - {None}), type(model)}}
    checked: set[type] = set()
    for name, module in model.named_modules():
        description, cls = f"{name or 'The model'} ({type(module).__name__})", type(module)
        if module in skipped or module is model:
            methods = [method for owner, method in function_refs[cls] if owner is cls]
            for method in vars(module).keys() & (["forward"] if module not in skipped else methods):
                # Removing accelerate's hook leaves the stock method behind, on the instance.
                if getattr(vars(module)[method], "__func__", None) is not getattr(cls, method):
                    raise UnsupportedModel(
                        f"{description} has a patched {method}. If accelerate's hooks did that, load the model without "
                        "offloading or several devices; otherwise patch it after init_inference."
                    )
        if module in skipped and cls not in checked:
            checked.add(cls)
            _check_functions(module, description, function_refs[cls])


def _check_functions(module: nn.Module, description: str, function_refs: Sequence[FunctionRef]) -> None:
    """Refuse a module whose class has, or calls, a function that neither torch nor transformers wrote."""
    for owner, name in function_refs:
        if not (source := stock_code.foreign_module(getattr(owner, name))):
            continue
        if owner is not type(module):
            raise UnsupportedModel(
                f"{owner.__name__}.{name} has been replaced by a function from {source}, which our kernels would skip"
            )
        # A subclass's new methods are reached only through one that it overrides.
        if name == "forward" or hasattr(stock_class(module), name):
            raise UnsupportedModel(
                f"{description} has a {name} from {source}, which our kernels would skip. {remedy(module)}"
            )


def check_modules(model: Any, family: Family, entries: Sequence[Entry]) -> None:
    """Check that the modules match the spec, which comes from a config that may have been edited since loading."""
    for entry in entries:
        linear_cls = nn.Module if entry.ref.convolution else Conv1D if entry.ref.transposed else nn.Linear
        layer_cls = {"linear": linear_cls, "embedding": nn.Embedding, "table": nn.Embedding}.get(entry.kind, nn.Module)
        for path in entry.ref.paths:
            module = module_at(model, path)
            _check_layer(module, "The LM head" if entry.name == HEAD else path, layer_cls, entry.ref.parameter)
            found = getattr(module, "variance_epsilon", getattr(module, "eps", 0.0))
            if entry.norm is not None and found != entry.norm.epsilon:
                raise UnsupportedModel(
                    f"{path} ({type(module).__name__}) has the epsilon {found}, not the config's {entry.norm.epsilon}. "
                    f"{EDIT_ADVICE}"
                )
    for mlp in (mlp for stack_family in family.stacks for mlp in stack_family.stack.mlps):
        _check_activation(model, mlp)


def _check_layer(module: Any, name: str, layer_cls: type, parameter: str) -> None:
    """Refuse a layer that is not a stock one. Adapters and quantizers change the arithmetic by subclassing it."""
    weight = getattr(module, parameter, None)
    allows_subclass = layer_cls not in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"
    is_stock = isinstance(module, layer_cls) if allows_subclass else type(module) is layer_cls
    if not is_stock or (weight is not None and parameter not in module._buffers and not is_plain(weight)):
        raise UnsupportedModel(
            f"{name} is a {type(module).__module__}.{type(module).__name__} with a {type(weight).__name__} weight, "
            f"not a stock floating-point layer. {remedy(module)}"
        )
    if weight is not None and weight.is_meta:
        raise UnsupportedModel(f"{name} has no values: it is on the meta device. Load the model without offloading.")


def _check_activation(model: Any, mlp: MlpSpec) -> None:
    path, name = mlp.up.paths[0], mlp.activation
    path = path.rpartition(".")[0] if mlp.up.parameter == "weight" else path  # Experts hold their own activation.
    x = torch.linspace(-8, 8, 65, dtype=torch.float32, device="cpu")
    expected = ACT2FN[_STOCK_ACTIVATIONS.get(name, name)](x)
    for field, module in module_at(model, path).named_children():
        if field.endswith(_ACTIVATION_FIELDS) and (list(module.parameters()) or not _computes(module, x, expected)):
            raise UnsupportedModel(
                f"{path}.{field} is a {type(module).__name__}, not the config's {name}. {EDIT_ADVICE}"
            )


def _computes(module: nn.Module, x: torch.Tensor, expected: torch.Tensor) -> bool:
    return torch.allclose(module.forward(x.clone()), expected, rtol=0, atol=2e-5)  # The two GELUs differ by 5e-4.


def remedy(module: nn.Module) -> str:
    """Return advice on how to turn a layer back into a stock one."""
    if parametrize.is_parametrized(module):
        return "Make the change permanent with torch.nn.utils.parametrize.remove_parametrizations()."
    if hasattr(module, "weight_mask"):
        return "Make the pruning permanent with torch.nn.utils.prune.remove()."
    if not type(module).__module__.startswith("peft."):
        return "Use transformers' own layers, and load unquantized."
    try:
        if not hasattr(module, "modules_to_save"):
            copy.deepcopy(module).merge()  # type: ignore[operator]
    except (AttributeError, NotImplementedError, RuntimeError, ValueError):
        return "This kind of PEFT adapter cannot be merged into the weights."
    return "Merge the adapter with merge_and_unload() first."


def check_against_config(base: Any, family: Family, entries: Sequence[Entry]) -> None:
    """Compare the modules with those that transformers builds from the config. Any others were attached by the user,
    and are never called."""
    built = dict(rebuild_from_config(base).named_modules())
    in_spec = {
        f"{path}.{part}" for entry in entries for path in entry.ref.paths for part in (entry.ref.parameter, "bias")
    }
    for path, module in base.named_modules():
        fresh = built.get(path)
        if isinstance(module, nn.Conv1d | nn.Conv2d) and fresh is not None and family.fuses(path):
            for name in _CONVOLUTION_SETTINGS:
                if (found := getattr(module, name)) != (expected := getattr(fresh, name, found)):
                    raise UnsupportedModel(f"{path}.{name} is {found!r}, not the config's {expected!r}. {EDIT_ADVICE}")
        if fresh is not None and type(fresh) is type(module):
            learned_buffers = {name for name in fresh._buffers if f"{path}.{name}" in in_spec}
            if edit := next(edited_settings(path, module, fresh, learned_buffers), None):
                raise UnsupportedModel(f"{edit}. {EDIT_ADVICE}")
            for name, _ in fresh.named_parameters(path, recurse=False):
                if name not in in_spec and family.fuses(name):
                    raise UnsupportedModel(f"Our kernels would skip the parameter {name}: its family does not read it")


def edited_settings(path: str, module: nn.Module, fresh: nn.Module, ignored: Container[str] = ()) -> Iterator[str]:
    """Describe each setting of `module` that differs in `fresh`, which was just built from the config.

    Modules copy the config when they are built. If either was edited since, the stock model follows the modules."""
    found = vars(module) | module._buffers
    for name, expected in (vars(fresh) | fresh._buffers).items():
        exempt = name in ignored or any(
            pattern.search(name) for pattern in (HARMLESS_ATTRIBUTES, _READ_FROM_MODULES, _NO_EFFECT)
        )
        if not exempt and not _matches_expected(found.get(name, expected), expected):
            full_name = f"{path}.{name}".lstrip(".")
            values = "" if isinstance(expected, torch.Tensor) else f" ({found[name]!r}, not {expected!r})"
            yield f"{full_name} is not what the config makes it{values}"


def _matches_expected(found: Any, expected: Any) -> bool:
    if isinstance(found, torch.Tensor) and isinstance(expected, torch.Tensor):
        if found.dim() != expected.dim():
            return False
        # Tables may have been cut or lengthened with the positions, and rounded with the model.
        shared = tuple(slice(min(sizes)) for sizes in zip(found.shape, expected.shape, strict=True))
        found, expected = found[shared].cpu(), expected[shared]
        if expected.is_floating_point():
            return torch.allclose(found.float(), expected.float(), rtol=2**-7, atol=2**-20)
        return torch.equal(found.to(expected.dtype), expected)
    plain = (bool, int, float, type(None))
    return found == expected if isinstance(found, plain) and isinstance(expected, plain) else True
