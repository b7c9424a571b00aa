"""A converted model through every pickler, within one process."""

import copy
import gc
import io
import mmap
import os
import pickle
import warnings
import weakref
from multiprocessing.reduction import ForkingPickler

import cloudpickle
import dill
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from inference import from_pretrained, init_inference
from inference.hf.generation.generate import Generate
from inference.hf.patching.parameter import PackedParameter, Values

from .. import tiny
from ..conftest import select_backend
from ..hf.conftest import no_silent_detour  # noqa: F401
from ..hf.test_generate import count_stock_loops
from ..linear import compare as linear
from ..linear.conftest import tiny_matrices_are_packed  # noqa: F401
from ..linear.test_composite import request, vision_language
from ..linear.test_peft import adapted, lora
from ..tasks import models as tasks

TOKENS, NEW_TOKENS = linear.TOKENS, linear.NEW_TOKENS
DTYPES = ["fp32", "fp16", "bf16", "int8", "int4"]
WIDE = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 1024, "tie_word_embeddings": True}


def torch_save(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


PICKLERS = {
    "pickle": (pickle.dumps, pickle.loads),
    "protocol 5": (lambda value: pickle.dumps(value, 5), pickle.loads),
    "torch.save": (torch_save, lambda data: torch.load(io.BytesIO(data), weights_only=False)),
    "cloudpickle": (cloudpickle.dumps, pickle.loads),
    "dill": (dill.dumps, dill.loads),
    "multiprocessing": (ForkingPickler.dumps, pickle.loads),
}


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


def stores(engine):
    return [store for store, _ in engine._packed]


def packed_bytes(engine):
    return sum(store.nbytes for store in stores(engine))


def convert_quietly(stock, **settings):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*keeps its stock forward")
        return init_inference(copy.deepcopy(stock), **{"self_check": False} | settings)


def assert_equivalent(clone, engine, inputs=None, generates=True):
    inputs = inputs or {"input_ids": TOKENS}
    assert repr(clone) == repr(engine)
    assert torch.equal(tasks.answer(clone(**inputs)), tasks.answer(engine(**inputs)))
    if generates:
        assert torch.equal(clone.generate(**inputs, **NEW_TOKENS), engine.generate(**inputs, **NEW_TOKENS))


def forbid_unpacking(monkeypatch):
    monkeypatch.setattr(Values, "read", lambda self: pytest.fail("A weight was unpacked"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tier", ["fused", "linear"])
def test_every_dtype_arrives_packed(tier, dtype, monkeypatch):
    stock = tiny.model("llama") if tier == "fused" else linear.model("glm4", num_hidden_layers=1)
    engine = convert_quietly(stock, dtype=dtype, calibrate=[TOKENS] if dtype == "int4" else None)
    engine.generate(TOKENS, **NEW_TOKENS)
    with monkeypatch.context() as patch:
        forbid_unpacking(patch)
        patch.setattr("inference.weights.packed.Packer.pack", lambda *args: pytest.fail("It was packed again"))
        clone = round_trip(engine)
    assert clone.coverage == tier and packed_bytes(clone) == packed_bytes(engine)
    assert clone.inference_config.calibrate is (True if dtype == "int4" else None)
    assert_equivalent(clone, engine)
    torch.testing.assert_close(clone.module.state_dict(), engine.module.state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module")
def wide():
    return convert_quietly(tiny.model("llama", **WIDE), dtype="int8")


@pytest.mark.parametrize("pickler", PICKLERS)
def test_every_pickler_sends_one_packed_copy_of_the_weights(pickler, wide):
    (dumps, loads), (store,) = PICKLERS[pickler], stores(wide)
    expected = wide.generate(TOKENS, **NEW_TOKENS)

    def addresses():
        return [weight.data.data_ptr() for weight in (*store.matrices.values(), *store.tensors.values())]

    before, files = addresses(), len(os.listdir("/proc/self/fd"))
    data = dumps(wide)
    assert store.nbytes < len(data) < 1.05 * store.nbytes
    assert addresses() == before and len(os.listdir("/proc/self/fd")) < files + 8
    clone = loads(data)
    assert torch.equal(clone.generate(TOKENS, **NEW_TOKENS), expected)
    assert_equivalent(clone, wide)
    (arrived,) = stores(clone)
    assert clone.lm_head.weight is clone.model.embed_tokens.weight
    assert clone.lm_head.weight.operand.matrices[0].weight is arrived.matrices["head"] is arrived.matrices["embedding"]


QUICK = ["gpt2", "gpt_neox", "bert", "qwen2_moe", "marian", "whisper", "clip", "siglip", "dinov2"]
# Stock's backbones cannot be pickled.
PICKLABLE = [name for name in (*tiny.CONFIGS, *tasks.MODELS) if not name.endswith("-backbone")]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in PICKLABLE]
)
def test_every_family_round_trips(name, monkeypatch):
    stock = tiny.model(name) if name in tiny.CONFIGS else tasks.model(name)
    engine = convert_quietly(stock, dtype="int8", self_check=True)
    clone = round_trip(engine)
    assert clone.coverage == "fused"
    assert_equivalent(clone, engine, tasks.inputs(stock), generates=False)
    if Generate.of(engine):
        loops = count_stock_loops(monkeypatch)
        source = tasks.source(stock, "right" if stock.config.is_encoder_decoder else "left")
        assert torch.equal(clone.generate(**source, **NEW_TOKENS), engine.generate(**source, **NEW_TOKENS))
        assert not loops
    torch.testing.assert_close(clone.module.state_dict(), engine.module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["experts", "adapter", "composite"])
def test_the_linear_tier_round_trips(kind):
    stock = {
        "experts": lambda: linear.model("glm4_moe", num_hidden_layers=2),
        "adapter": lambda: adapted(tiny.model("llama"), lora("q_proj")),
        "composite": lambda: vision_language("llava"),
    }[kind]()
    engine = convert_quietly(stock, dtype="int8", self_check=True)
    clone = round_trip(engine)
    assert linear.packed_names(clone) == linear.packed_names(engine) != set()
    assert_equivalent(clone, engine, request("llava") if kind == "composite" else None)


def test_pickling_and_packed_folders_work_together(tmp_path):
    engine = convert_quietly(tiny.model("gpt2"), dtype="int8")
    round_trip(round_trip(engine)).save_packed(tmp_path)
    assert_equivalent(round_trip(from_pretrained(tmp_path)), engine)


def test_a_bare_model_and_its_bound_methods_round_trip(monkeypatch):
    model, loops = convert_quietly(tiny.model("llama")).module, count_stock_loops(monkeypatch)
    clone, generate, generate_batch = round_trip(model), round_trip(model.generate), round_trip(model.generate_batch)
    gc.collect()
    for method in clone.generate, generate, round_trip(generate):
        assert torch.equal(method(TOKENS, **NEW_TOKENS), model.generate(TOKENS, **NEW_TOKENS))
    monkeypatch.setattr(type(model), "generate_batch", lambda *args, **kwargs: pytest.fail("Stock ran"))
    (row,) = generate_batch(TOKENS[:1].tolist(), **NEW_TOKENS).values()
    assert row.generated_tokens == model.generate(TOKENS[:1], **NEW_TOKENS)[0, -4:].tolist() and not loops


def test_copies_still_share_their_weights(wide):
    data = pickle.dumps([wide, copy.deepcopy(wide)])
    first, second = pickle.loads(data)
    assert len(data) < 1.1 * packed_bytes(wide)
    assert first.module is not second.module and stores(first)[0] is stores(second)[0]


def test_a_weight_by_itself_is_an_ordinary_tensor(wide):
    weights = dict(wide.lm_head.named_parameters()) | wide.model.norm.state_dict(prefix="norm.")
    loaded = torch.load(io.BytesIO(torch_save(weights)))
    assert [type(weight) for weight in loaded.values()] == [torch.Tensor] * 2
    assert torch.equal(loaded["weight"], wide.lm_head.weight)


def test_both_sides_free_their_weights_at_once():
    engine = convert_quietly(tiny.model("llama"))
    clone = round_trip(engine)
    clone.generate(TOKENS, **NEW_TOKENS)
    matrices = [weakref.ref(stores(model)[0].matrices["layers.0.mlp.up"]) for model in (engine, clone)]
    gc.collect()
    gc.disable()
    try:
        del engine, clone
        assert [reference() for reference in matrices] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("sender", "receiver"),
    [
        ("native", "torch"),
        ("torch", "native"),
        ("native", "portable"),
        pytest.param("native", "emulated", marks=[pytest.mark.emulated, pytest.mark.slow]),
    ],
)
@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_the_receiver_uses_its_own_flags(sender, receiver, dtype, monkeypatch):
    """The model acts as if the receiver had converted it. Each layout orders a gated matrix's biases differently."""
    stock = tiny.model("llama", mlp_bias=True, attention_bias=True)
    select_backend(sender, monkeypatch)
    engine = convert_quietly(stock, dtype=dtype)
    data = pickle.dumps(engine)
    select_backend(receiver, monkeypatch)
    clone, local = pickle.loads(data), convert_quietly(stock, dtype=dtype)
    assert clone._runner.model.target == local._runner.model.target
    assert_equivalent(clone, local)


@pytest.mark.parametrize("offset", [0, 1, 8])
def test_read_only_buffers_are_used_in_place_if_aligned(offset, wide, tmp_path):
    """Ray's object store gives read-only buffers. A write to one would be a segmentation fault."""
    buffers, maps = [], []
    data = pickle.dumps(wide, 5, buffer_callback=buffers.append)
    for index, buffer in enumerate(buffers):
        (path := tmp_path / str(index)).write_bytes(bytes(offset) + buffer.raw())
        with path.open("rb") as file:
            maps.append(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    with warnings.catch_warnings(action="error"), torch.inference_mode():
        clone = pickle.loads(data, buffers=[memoryview(mapping)[offset:] for mapping in maps])
    references = [weakref.ref(mapping) for mapping in maps]
    del maps
    assert {reference() is not None for reference in references} == {offset == 0}
    assert {matrix.data.data_ptr() % 64 for matrix in stores(clone)[0].matrices.values()} == {0}
    assert_equivalent(clone, wide)


def test_the_fingerprint_follows_the_model_alone(monkeypatch):
    from datasets.fingerprint import Hasher

    stock, other = tiny.model("gpt_neox"), tiny.model("gpt_neox")
    other.gpt_neox.layers[1].mlp.dense_h_to_4h.weight[0, 0] += 1
    engine, again, changed = (convert_quietly(model, dtype="int8") for model in (stock, stock, other))
    again.generate(TOKENS, **NEW_TOKENS)
    again(TOKENS)
    with again.gpt_neox.layers[0].register_forward_hook(lambda *args: None), pytest.warns(match="cannot fuse"):
        again(TOKENS)
    forbid_unpacking(monkeypatch)
    assert Hasher.hash(engine) == Hasher.hash(again) != Hasher.hash(changed)


def test_the_copy_notices_hooks_and_edits():
    engine = convert_quietly(tiny.model("llama"))
    clone, calls = round_trip(engine), []
    with clone.model.layers[0].register_forward_hook(lambda *args: calls.append(1)), pytest.warns(match="hooks"):
        clone(TOKENS)
    assert calls == [1] and clone.coverage == "fused"
    for change in clone.half, lambda: clone.module.load_state_dict(engine.module.state_dict()):
        with pytest.raises(RuntimeError, match="cannot be changed"):
            change()
    clone.config.rms_norm_eps = clone.model.norm.variance_epsilon = 0.5
    assert engine.coverage == "fused" and "variance_epsilon, which was changed" in repr(clone)
    clone.model.norm.weight = torch.nn.Parameter(torch.ones(48), requires_grad=False)
    with pytest.warns(match="cannot fuse"):
        assert_equivalent(round_trip(clone), clone)


def test_a_hook_travels_with_a_pickler_that_takes_it():
    engine = convert_quietly(tiny.model("llama"))
    engine.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output * 2)
    with pytest.warns(match="hooks"):
        assert_equivalent(pickle.loads(cloudpickle.dumps(engine)), engine)


@pytest.mark.parametrize("author", ["user", "transformers"])
def test_code_that_the_receiver_has_patched_is_noticed(author, monkeypatch):
    from transformers.models.cohere.modeling_cohere import rotate_half

    data = pickle.dumps(convert_quietly(tiny.model("llama")))
    with monkeypatch.context() as patch:
        patch.setattr(modeling_llama, "rotate_half", rotate_half if author == "transformers" else lambda x: x)
        clone = pickle.loads(data)
        assert "rotate_half, which was changed" in repr(clone) and "rotate_half" in repr(round_trip(clone))
    assert clone.coverage == "fused"


def test_another_version_is_refused(wide, monkeypatch):
    data = pickle.dumps(wide.module)
    monkeypatch.setattr("inference.__version__", "0.0.1")
    with pytest.raises(RuntimeError, match=r"this process has fused-inference 0\.0\.1.*save_packed"):
        pickle.loads(data)


def test_a_pipeline_round_trips():
    words = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    pipe = transformers.pipeline("fill-mask", tiny.model("bert", vocab_size=len(words)), tokenizer=words)
    engine, texts = init_inference(pipe, dtype="int8"), ["Bread is [MASK].", "[MASK]"]
    for clone in round_trip(engine), round_trip(pipe):
        assert isinstance(clone.model.bert.embeddings.word_embeddings.weight, PackedParameter)
        assert clone(texts, batch_size=2) == pipe(texts, batch_size=2)
