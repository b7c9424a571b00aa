import pytest
import torch
import transformers

from .. import tiny
from ..families.variants import longrope
from .compare import DECODERS, assert_same, ids
from .test_generate import ENDS

PROMPTS = [list(range(3, 3 + length)) for length in (20, 1, 7, 7, 33)]


def generate_alone(stock, prompt, **options):
    return stock.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize("options", [{}, ENDS | {"min_new_tokens": 3}, ENDS | {"repetition_penalty": 1.5}], ids=str)
def test_each_prompt_gets_what_generate_gives_it(family, options, device):
    stock, engine = tiny.pair(family, device)
    results = engine.generate_batch(PROMPTS, transformers.GenerationConfig(max_new_tokens=12, **options))
    assert list(results) == [f"req_{index}" for index in range(5)]
    for (name, result), prompt in zip(results.items(), PROMPTS, strict=True):
        assert (result.request_id, result.prompt_ids, result.is_finished(), result.error) == (name, prompt, True, None)
        assert result.generated_tokens == generate_alone(stock, prompt, max_new_tokens=12, **options)


@pytest.mark.parametrize("family", tiny.DECODERS)
def test_every_family_matches_stock(family):
    stock, engine = tiny.pair(family)
    assert engine.generate_batch(PROMPTS[:1], max_new_tokens=6)["req_0"].generated_tokens == generate_alone(
        stock, PROMPTS[0], max_new_tokens=6
    )


@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 14},
        {"max_new_tokens": 30, "forced_eos_token_id": 9},
        {"max_length": 12, "encoder_repetition_penalty": 9.0},
    ],
    ids=str,
)
def test_settings_that_depend_on_the_prompt_apply_to_each_prompt(options):
    stock, engine = tiny.pair("llama", eos_token_id=None)
    results = engine.generate_batch(PROMPTS[1:3], **options).values()
    assert [result.generated_tokens for result in results] == [
        generate_alone(stock, prompt, **options) for prompt in PROMPTS[1:3]
    ]


def test_keys_are_recomputed_past_longropes_switch():
    stock, engine = tiny.pair("phi3", eos_token_id=None, **longrope(12))
    result = engine.generate_batch(PROMPTS[2:3], max_new_tokens=15)["req_0"]
    assert result.generated_tokens == generate_alone(stock, PROMPTS[2], max_new_tokens=15, use_cache=False)


def test_more_prompts_than_a_step_has_rows_match_stock():
    stock, engine = tiny.pair("llama", eos_token_id=None)
    prompts = ids(600, 3)
    results = engine.generate_batch(prompts.tolist(), max_new_tokens=4)
    assert [result.generated_tokens for result in results.values()] == stock.generate(prompts, max_new_tokens=4)[
        :, 3:
    ].tolist()


def test_samples_have_logprobs_and_timestamps():
    stock, engine = tiny.pair("llama", eos_token_id=None)
    config = transformers.GenerationConfig(max_new_tokens=6, do_sample=True, top_k=0, num_return_sequences=2)
    batching = transformers.ContinuousBatchingConfig(return_logprobs=True)
    results = engine.generate_batch(PROMPTS[:1], config, batching, record_timestamps=True, progress_bar=True)
    assert list(results) == ["req_0__child#0", "req_0"]
    assert len({tuple(result.generated_tokens) for result in results.values()}) == 2
    for result in results.values():
        logprobs = stock(torch.tensor([PROMPTS[0] + result.generated_tokens])).logits[0, 19:-1].log_softmax(1)
        assert_same(torch.tensor(result.logprobs), logprobs[range(6), result.generated_tokens])
        assert len(result.timestamps) == 6 and result.created_time <= result.lifespan[0] <= result.lifespan[1]


def test_generation_ends_at_the_last_position():
    engine = tiny.pair("gpt2", eos_token_id=None)[1]
    results = engine.generate_batch([[5] * 60, [6]], max_new_tokens=9)
    assert [len(result.generated_tokens) for result in results.values()] == [5, 9]
    assert len(engine.generate_batch([[5] * 50])["req_0"].generated_tokens) == 14


@pytest.mark.parametrize(("length", "options"), [(64, {}), (70, {}), (10, {"max_length": 10})], ids=str)
def test_a_prompt_that_leaves_no_room_is_refused_as_by_generate(length, options):
    stock, engine = tiny.pair("llama")
    with pytest.raises(ValueError, match="Input length"):
        generate_alone(stock, [5] * length, **options)
    with pytest.raises(ValueError, match=f"A prompt of {length} tokens leaves no room"):
        engine.generate_batch([[5], [5] * length], **options)


def test_generate_with_the_paged_cache_implementation_matches_stock():
    stock, engine = tiny.pair("llama", eos_token_id=None)
    prompts = ids(2, 5)
    expected = stock.generate(prompts, max_new_tokens=4)
    assert_same(engine.generate(prompts, max_new_tokens=4, cache_implementation="paged")[0], expected)


def test_bad_input_is_named():
    engine = tiny.pair("gpt2")[1]
    assert engine.generate_batch([]) == {}
    for message, inputs, options in [
        (r"inputs\[1\] must be a list", [[3], []], {}),
        (r"inputs\[0\] must be a list", [3, 4], {}),
        ("input_ids is out of range: 101", [[3], [101, 3]], {}),
        ("position is out of range: 64", [[3] * 65], {}),
        ("takes no num_beams", [[3]], {"num_beams": 2}),
        ("takes no logits_processor", [[3]], {"logits_processor": [print]}),
        ("takes no padding", [[0, 3]], {"attention_mask": torch.tensor([[0, 1]])}),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.generate_batch(inputs, max_new_tokens=2, **options)
