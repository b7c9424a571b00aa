"""Sharded models give the one-rank answers."""

import pytest
import torch
import torch.distributed as dist
import transformers

from inference import from_pretrained, init_inference
from inference.layers import TensorParallelAttention, row_parallel
from inference.ops.plan.collectives import all_reduce

from .. import tiny
from ..families.backends import MAIN, TOLERANCE, on_main_backends
from ..families.variants import CHANGED
from ..layers import reference

BEST = MAIN[0]


def answers(model, device):
    batch = tiny.padded([2, 5, 9], "left", device)
    logits = model(**batch).logits[batch["attention_mask"].bool()]
    return logits, model.generate(**batch, max_new_tokens=8, min_new_tokens=8) if model.can_generate() else None


def sharded_answers(rank, device, family, options, settings):
    return answers(init_inference(tiny.model(family, **options), device=device, **settings), device)


def check_against_stock(group, family, options, backend=BEST, dtype="fp32", **settings):
    settings = {"mp_size": group.size, "dtype": dtype} | settings
    results = group.run(sharded_answers, family, options, settings, backend=backend)
    logits, tokens = answers(tiny.model(family, **options), "cpu")
    for our_logits, our_tokens in results:
        assert tiny.relative_error(our_logits.cpu(), logits) < TOLERANCE[dtype]
        assert tokens is None or torch.equal(our_tokens.cpu(), tokens if dtype == "fp32" else results[0][1].cpu())


@pytest.mark.parametrize("family", CHANGED)
def test_every_family_matches_stock_on_two_ranks(family, ranks):
    check_against_stock(ranks(2), family, CHANGED[family])


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_heads_that_do_not_divide_evenly_match_stock(family, size, ranks):
    check_against_stock(ranks(size), family, {})


@pytest.mark.parametrize(("heads", "kv", "size"), [(8, 2, 2), (8, 2, 4), (9, 3, 2), (9, 3, 3), (9, 3, 4), (6, 6, 4)])
def test_grouped_heads_with_biases_match_stock(heads, kv, size, ranks):
    shape = {"hidden_size": 72, "intermediate_size": 70, "num_attention_heads": heads, "num_key_value_heads": kv}
    check_against_stock(ranks(size), "llama", CHANGED["llama"] | shape)


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize(
    "family", ["cohere", "mpnet", "olmoe", "qwen2_moe", pytest.param("deepseek_v3", marks=pytest.mark.slow)]
)
def test_per_head_weights_and_uneven_experts_match_stock(family, size, ranks):
    """OLMoE's norms span all heads, and ranks share its KV heads."""
    check_against_stock(ranks(size), family, CHANGED[family])


@on_main_backends
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_every_dtype_matches_stock_on_two_ranks(dtype, device, ranks, request):
    backend = request.node.callspec.params["device"]
    if backend == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    shape = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
    check_against_stock(ranks(2), "llama", CHANGED["llama"] | shape, backend, dtype)


def test_a_model_is_sharded_without_kernel_injection(ranks):
    check_against_stock(ranks(2), "gpt2", {}, replace_with_kernel_inject=False)


def general_path(rank, device, family):
    stock, engine = tiny.model(family), init_inference(tiny.model(family), mp_size=4)
    batch = tiny.padded([7, 7], "left")
    batch["attention_mask"][0, 2] = 0
    if family != "bloom":
        batch["attention_mask"] = torch.randn(2, stock.config.num_attention_heads, 7, 7)
    actual, expected = (model(**batch, output_attentions=True) for model in (engine, stock))
    pairs = zip((actual.logits, *actual.attentions), (expected.logits, *expected.attentions), strict=True)
    return max(tiny.relative_error(ours[..., 3:, :], theirs[..., 3:, :]) for ours, theirs in pairs)


@pytest.mark.parametrize("family", ["bloom", "llama", pytest.param("deepseek_v3", marks=pytest.mark.slow)])
def test_attention_weights_and_masks_cover_all_heads(family, ranks):
    assert max(ranks(4).run(general_path, family)) < TOLERANCE["fp32"]


def held_bytes(rank, device, size):
    shape = {"hidden_size": 768, "intermediate_size": 768, "num_attention_heads": 12, "num_key_value_heads": 12}
    engine = init_inference(tiny.model("llama", num_hidden_layers=1, **shape), mp_size=size)
    cache = engine.module.base_model(**tiny.padded([5], "left"), use_cache=True)[1]
    plain = sum(parameter.nbytes for parameter in engine.parameters() if type(parameter) is torch.nn.Parameter)
    return block_bytes(engine) + plain, cache.layers[0].keys.nbytes


def block_bytes(engine):
    ops = [sublayer.op for sublayer in engine._runner.model.sublayers]
    halves = list(zip(ops[::2], ops[1::2], strict=True))
    return sum(matrix.nbytes for a, m in halves for matrix in (a.qkv, a.out.weight, m.up, m.down.weight))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_rank_holds_its_share_of_the_blocks_and_the_cache(size, ranks):
    unsharded_bytes = 7 * 768 * 768 * 4, 5 * 768 * 4
    assert ranks(size).run(held_bytes, size) == [(unsharded_bytes[0] // size, unsharded_bytes[1] // size)] * size


def lone_attention(rank, device, name, size, dtype):
    config, weights = reference.case(name, mp_size=size, dtype=dtype, device=device)
    block = TensorParallelAttention(config, *weights)
    x, residual = torch.randn(2, 2, 7, 48).to(device)
    cache, sums = block.new_cache(), []
    steps = [slice(7)] if name == "encoder" else [slice(6), slice(6, 7)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_parallel, "all_reduce", lambda *arguments: sums.append(all_reduce(*arguments)))
        result = torch.cat([block(x[:, step], residual=residual[:, step], cache=cache) for step in steps], 1)
    assert len(sums) == len(steps)
    return tiny.relative_error(result, reference.attention(config, weights, x) + residual), block.heads


@pytest.mark.parametrize(("size", "dtype"), [(2, "int8"), (2, "fp16"), (3, "bf16"), (4, "fp32")])
@pytest.mark.parametrize("name", reference.SETTINGS)
def test_tensor_parallel_attention_matches_float64_with_one_all_reduce_a_step(name, size, dtype, ranks):
    errors, heads = zip(*ranks(size).run(lone_attention, name, size, dtype), strict=True)
    assert max(errors) < reference.TOLERANCE[dtype]
    assert [head for rank_heads in heads for head in rank_heads] == list(range(reference.SETTINGS[name]["heads"]))


def two_copies(rank, device, own_groups):
    """Each copy of the model has its own input, which a sum over the wrong ranks would mix."""
    init_inference(tiny.model("gpt2"), mp_size=4)
    group = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2] if own_groups else None
    engine = init_inference(tiny.model("gpt2"), tensor_parallel={"tp_size": 2, "tp_group": group})
    members = dist.get_process_group_ranks(engine.mp_group)
    batch = tiny.padded([4 + members[0]], "left")
    assert tiny.relative_error(engine(**batch).logits, tiny.model("gpt2")(**batch).logits) < TOLERANCE["fp32"]
    torch.manual_seed(rank)
    return members, engine.generate(**batch, do_sample=True, max_new_tokens=6).tolist()


@pytest.mark.parametrize(("own_groups", "pairs"), [(False, [[0, 1], [2, 3]]), (True, [[0, 2], [1, 3]])])
def test_four_processes_hold_two_copies(own_groups, pairs, ranks):
    results = ranks(4).run(two_copies, own_groups)
    for first, second in pairs:
        assert results[first] == results[second]
        assert results[first][0] == [first, second]


def real_answers(rank, device, name, size):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(["The tide comes in twice a day because", "Bread is"], return_tensors="pt", padding=True)
    engine = init_inference(model, mp_size=size)
    tokens = engine.generate(**batch, max_new_tokens=24, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    return engine(**batch).logits[batch["attention_mask"].bool()], tokens, block_bytes(engine)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_checkpoints_match_one_rank_and_split_evenly(name, ranks):
    [(logits, tokens, unsharded_bytes)] = ranks(1).run(real_answers, name, 1)
    for size in 2, 3, 4:
        results = ranks(size).run(real_answers, name, size)
        error = max(tiny.relative_error(result[0], logits) for result in results)
        shares = [round(result[2] / unsharded_bytes, 3) for result in results]
        print(f"{name} on {size} ranks: relative error {error:.1e}, shares of the block weights {shares}")
        assert error < 1e-4
        assert all(torch.equal(result[1], tokens) for result in results)
        assert max(shares) < 1.25 / size


def loaded_answers(rank, device, folder, size):
    engine = from_pretrained(folder, mp_size=size)
    with pytest.raises(ValueError, match="Save with mp_size=1"):
        engine.save_packed(folder.with_name("shard"))
    return answers(engine, device)


@pytest.mark.parametrize(
    ("family", "dtype", "size"), [("llama", None, 2), ("bloom", "fp32", 3), ("llama", "int8", 2), ("llama", "int4", 2)]
)
def test_a_checkpoint_or_a_packed_folder_opens_on_several_ranks(family, dtype, size, ranks, tmp_path):
    stock, engine = tiny.pair(family, dtype=dtype, **CHANGED[family])
    (engine.save_packed if dtype else stock.save_pretrained)(tmp_path / "model")
    for logits, _ in ranks(size).run(loaded_answers, tmp_path / "model", size):
        assert tiny.relative_error(logits, answers(stock, "cpu")[0]) < TOLERANCE[dtype or "fp32"]


def quantized_answers(rank, device, folder):
    settings = {"dtype": "int4", "kv_dtype": "int8", "keep_precision": "*.0.mlp.down_proj"}
    engine = from_pretrained(folder, mp_size=2, **settings)
    matrices = engine._runner.model.store.matrices
    balanced = all("columns" in matrix.parts for matrix in matrices.values() if matrix.format.quantized)
    return *answers(engine, device), balanced


@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_each_rank_calibrates_and_quantizes_its_shard(family, ranks, tmp_path):
    stock = tiny.model(family, mlp_only_layers=[0], moe_intermediate_size=32, tie_word_embeddings=True)
    stock.save_pretrained(tmp_path)
    first, second = ranks(2).run(quantized_answers, tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert tiny.relative_error(first[0], answers(stock, "cpu")[0]) < TOLERANCE["int4"]
    assert first[2]
