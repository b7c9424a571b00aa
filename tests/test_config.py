import copy
import json
import re
from pathlib import Path

import pytest
import torch

from inference import DeepSpeedInferenceConfig, InferenceConfig, init_inference
from inference.config import load_config
from inference.deepspeed_keys import KEYS
from tests import tiny

ROOT = Path(__file__).parent.parent
_QUANT = {"enabled": True, "num_bits": 8, "q_type": "symmetric", "q_groups": 1}
# Every key of DeepSpeed's engine config, and of its ops' config, at its default.
ENGINE_DEFAULTS = {
    **dict.fromkeys(["replace_with_kernel_inject", "enable_cuda_graph", "use_triton", "triton_autotune"], False),
    **dict.fromkeys(["keep_module_on_host", "set_empty_params", "transposed_mode"], False),
    **dict.fromkeys(["checkpoint", "save_mp_checkpoint_path", "injection_policy", "injection_policy_tuple"]),
    **dict.fromkeys(["config", "mpu", "ep_group", "ep_mp_group"]),
    **dict.fromkeys(["training_mp_size", "min_out_tokens", "mp_size", "ep_size"], 1),
    **{"triangular_masking": True, "return_tuple": True, "replace_method": "auto", "base_dir": ""},
    **{"dtype": "torch.float16", "max_out_tokens": 1024, "moe_experts": [1], "moe_type": "standard"},
    "tensor_parallel": {"enabled": True, "tp_size": 1, "tp_grain_size": 64, "mpu": None, "tp_group": None},
    "zero": {"stage": 0, "contiguous_gradients": True, "offload_param": None},
    "moe": {"enabled": True, "ep_size": 1, "moe_experts": [1], "type": "standard", "ep_group": None},
    "quant": {
        "enabled": True,
        "activation": _QUANT,
        "weight": _QUANT | {"quantized_initialization": {}, "post_init_quant": {}},
        "qkv": {"enabled": True},
    },
    "checkpoint_config": dict.fromkeys(["checkpoint_dir", "save_mp_checkpoint_path", "base_dir"]),
}
OP_DEFAULTS = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "heads", "num_hidden_layers", "local_rank"], -1),
    **dict.fromkeys(["rotary_dim", "num_kv"], -1),
    **dict.fromkeys(["pre_layer_norm", "scale_attention", "rotate_every_two", "mlp_after_attn"], True),
    **dict.fromkeys(["stochastic_mode", "local_attention", "rotate_half", "bigscience_bloom", "use_mup"], False),
    **dict.fromkeys(["enable_qkv_quantization", "scale_attn_by_inverse_layer_idx", "return_single_tuple"], False),
    **{"layer_norm_eps": 1e-12, "norm_type": "LayerNorm", "window_size": 256, "mlp_act_func_type": 1},
}
PRESETS = {
    "cpu_bf16": {"dtype": torch.bfloat16, "device": "cpu"},
    "cpu_int8": {"dtype": torch.int8, "device": "cpu"},
    "cuda_fp16": {"dtype": torch.float16, "device": "cuda"},
    "like_stock": {"dtype": torch.float32, "stock_sampling": True},
    "two_cpu_ranks": {"device": "cpu", "mp_size": 2},
    "two_gpus": {"dtype": torch.float16, "device": "cuda", "mp_size": 2},
}


@pytest.mark.parametrize(
    "dtype, names",
    [
        (torch.float32, "fp32 float32 float"),
        (torch.float16, "fp16 float16 half"),
        (torch.bfloat16, "bf16 bfloat16 bfloat"),
        (torch.int8, "int8"),
        (None, "auto"),
    ],
)
def test_every_spelling_of_a_dtype_is_accepted(dtype, names):
    for name in names.split():
        for spelling in (dtype, name, name.upper(), f"torch.{name}"):
            assert InferenceConfig(dtype=spelling).dtype is dtype


@pytest.mark.parametrize(
    "theirs, ours",
    [
        ({"kernel_inject": False, "max_tokens": 7}, {"replace_with_kernel_inject": False, "max_out_tokens": 7}),
        ({"epsilon": 0.5, "tm": False}, {"layer_norm_eps": 0.5, "triangular_masking": False}),
        ({"tp": {"tp_size": 2}}, {"mp_size": 2}),
        ({"tensor_parallel": {"tp_size": 4}, "mp_size": 1}, {"mp_size": 4}),
        ({"tensor_parallel": {"tp_size": 1}, "mp_size": 4}, {"mp_size": 4}),
        ({"tensor_parallel": {"tp_size": 4, "enabled": False}}, {}),
        ({"tensor_parallel": {"tp_size": "auto"}, "max_tokens": "auto", "zero": {"stage": "auto"}}, {}),
        ({"tensor_parallel": None, "moe": False, "zero": {"offload_param": {"device": "none"}}}, {}),
        ({"quant": {"enabled": False, "weight": {"num_bits": 4}}}, {}),
        ({"rotate_half": True, "norm_type": "RMSNorm"}, {"rotate_every_two": False, "norm_type": "rms_norm"}),
    ],
)
def test_deepspeeds_spellings_equal_ours(theirs, ours):
    assert DeepSpeedInferenceConfig(**theirs) == InferenceConfig(**ours)


def test_deepspeeds_defaults_load():
    expected = InferenceConfig(dtype="fp16", replace_with_kernel_inject=False, enable_cuda_graph=False)
    assert load_config(ENGINE_DEFAULTS) == expected
    assert InferenceConfig(**OP_DEFAULTS | {"hidden_size": 64, "heads": 4}).head_size == 16


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_dumped_deepspeed_config_runs(tmp_path, family):
    path = tmp_path / "ds_config.json"
    path.write_text(json.dumps(ENGINE_DEFAULTS))
    engine = init_inference(tiny.model(family), path, kernel_inject=True)
    assert (engine.backend, engine.dtype) == ("cpu", torch.float16)


@pytest.mark.parametrize(
    "values, message",
    [
        ({"max_out_token": 1}, "'max_out_token' .did you mean 'max_out_tokens'"),
        ({"DType": "fp16"}, "'DType' .did you mean 'dtype'"),
        ({"tp": {"size": 2}}, "unknown config key 'tp.size'"),
        ({1: 2}, "unknown config key '1'"),
        ({"tp": 2}, "tp must be a dict"),
        ({"tp": {"enabled": "false", "tp_size": 2}}, "tp.enabled must be true or false"),
        ({"tp": {"tp_size": 2}, "mp_size": 4}, "mp_size is given twice"),
        ({"mp_size": 0}, "mp_size"),
        ({"dtype": torch.float64}, "use fp32, fp16, bf16, int8"),
        ({"device": "gpu"}, "not a torch device"),
        ({"epsilon": float("nan")}, "layer_norm_eps"),
        ({"heads": 9, "num_kv": 2}, "not a multiple of num_kv"),
        ({"heads": 4, "hidden_size": 32, "rotary_dim": 10}, "rotary_dim=10"),
        ({"checkpoint": "ds.json"}, "checkpoint=.*from_pretrained"),
        ({"ckpt_config": {"base_dir": "a"}}, "ckpt_config=.*from_pretrained"),
        ({"injection_policy": {torch.nn.Linear: None}}, "injection_policy=.*needs a policy"),
        ({"quant": {"weight": {"num_bits": 4}}}, "quant=.*dtype='int8'"),
        ({"quant": {"weight": {"post_init_quant": {"fc": {"num_bits": 8}}}}}, "quant=.*dtype='int8'"),
        ({"zero": {"stage": 3}}, "zero=.*not offloaded"),
        ({"tp": {"mpu": object()}}, "tp_group"),
        ({"mlp_after_attn": False}, "parallel_residual"),
    ],
)
def test_a_bad_config_is_refused_by_name(values, message):
    with pytest.raises(ValueError, match=message):
        load_config(values)


def test_keywords_override_and_the_dict_is_kept():
    values = {"dtype": "fp16", "max_tokens": 5, "tp": {"tp_size": 2}, "checkpoint": "ds.json"}
    before = copy.deepcopy(values)
    config = load_config(values, dtype="auto", max_out_tokens=9, tp={"tp_group": "ours"}, checkpoint=None)
    assert (config.dtype, config.max_out_tokens, config.mp_size, config.tp_group) == (None, 9, 2, "ours")
    assert load_config(config, tp={"enabled": False}).mp_size == 1
    assert values == before


def test_a_config_is_frozen_and_round_trips_through_json():
    config = InferenceConfig(dtype="bf16", device="cuda:1", heads=4, local_layers=(1,))
    assert load_config(json.loads(config.model_dump_json())) == config
    with pytest.raises(ValueError, match="frozen"):
        config.heads = 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_loads(tmp_path, encoding):
    path = tmp_path / "my config.json"
    path.write_bytes('\r\n{\r\n\t"dtype": "BF16",\r\n\t"mp_size": 2\r\n}\r\n\r\n'.encode(encoding))
    assert load_config(str(path)) == InferenceConfig(dtype=torch.bfloat16, mp_size=2)


@pytest.mark.parametrize("text, cause", [(" \n", "is empty"), ('{"a": 1,}', "line 1 column"), ("[]", "JSON object")])
def test_a_malformed_file_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=f"bad.json.*{cause}"):
        load_config(tmp_path / "bad.json")


@pytest.mark.parametrize("name", sorted({*PRESETS, *(path.stem for path in ROOT.glob("configs/*.json"))}))
def test_every_preset_has_its_values_and_converts_a_model(name):
    path = ROOT / "configs" / f"{name}.json"
    assert load_config(path) == InferenceConfig(**PRESETS[name])
    engine = init_inference(tiny.model("gpt2"), path, device="cpu", mp_size=1)
    assert engine.inference_config.dtype == PRESETS[name].get("dtype", torch.float32)


def test_every_key_is_documented():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("configuration.md", "deepspeed.md"))
    assert {*InferenceConfig.model_fields, *KEYS} - set(re.findall(r"\w+", text)) == set()
