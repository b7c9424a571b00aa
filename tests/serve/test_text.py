import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from inference.serve.text import TextStream, Vocabulary

from . import running


def sentencepiece():
    """As Llama 2's: a space belongs to the next word, the first is dropped, and rare characters are bytes."""
    symbols = ["<s>", "▁", "▁a", "▁b", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {symbol: at for at, symbol in enumerate(symbols)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    core.pre_tokenizer, steps = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders
    core.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


TOKENIZERS = [running.tokenizer(), sentencepiece()]
TEXT = st.text("ab é😀", min_size=1, max_size=12)


@given(st.sampled_from(TOKENIZERS), TEXT, TEXT, st.lists(st.text("ab 😀", min_size=1, max_size=3), max_size=2))
def test_the_pieces_are_the_text_up_to_its_first_stop(tokenizer, prompt, text, stops):
    before = tokenizer.encode(f"a{prompt}")
    tokens = [tokenizer.bos_token_id, *tokenizer.encode(f"a{prompt} {text}")[len(before) :]]
    stream, pieces = TextStream(Vocabulary(tokenizer), stops, before), []
    for at, token in enumerate(tokens, 1):
        if not stream.stopped:
            pieces.append(stream.add(token, at == len(tokens)))
    whole, joined = f" {text}", "".join(pieces)
    assert stream.stopped == any(stop in whole for stop in stops)
    assert not any(stop in joined for stop in stops)
    assert any(whole.startswith(joined + stop) for stop in stops) if stream.stopped else joined == whole


def test_a_token_is_spelt_with_its_space():
    assert list(map(Vocabulary(sentencepiece()).spell, [0, 2, 4])) == ["<s>", " a", "a"]
