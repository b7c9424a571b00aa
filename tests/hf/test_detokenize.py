import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from inference.hf.detokenize import TextStream, Vocabulary

from .tokenizer_kinds import byte_level, in_python, sentencepiece

TOKENIZERS = [byte_level(), sentencepiece()]
TEXT = st.text("ab é😀", min_size=1, max_size=12)


@given(st.sampled_from(TOKENIZERS), TEXT, TEXT, st.lists(st.text("ab 😀", min_size=1, max_size=3), max_size=2))
def test_the_pieces_are_the_text_up_to_its_first_stop(tokenizer, prompt, text, stops):
    before = tokenizer.encode(f"a{prompt}")
    tokens = [tokenizer.bos_token_id, *tokenizer.encode(f"a{prompt} {text}")[len(before) :]]
    stream, pieces = TextStream(Vocabulary(tokenizer), stops, before), []
    for at, token in enumerate(tokens, 1):
        if not stream.stopped:
            pieces.append(stream.add(token, at == len(tokens)))
    full_text, joined = f" {text}", "".join(pieces)
    assert stream.stopped == any(stop in full_text for stop in stops)
    assert not any(stop in joined for stop in stops)
    assert any(full_text.startswith(joined + stop) for stop in stops) if stream.stopped else joined == full_text


def test_a_token_is_spelt_with_its_space():
    assert list(map(Vocabulary(sentencepiece()).spell, [0, 2, 4, 6 + 0xE2])) == ["<s>", " a", "a", "bytes:\\xe2"]


@pytest.mark.parametrize("kind", [byte_level, sentencepiece, in_python])
def test_the_bytes_of_tokens_join_to_the_text(kind):
    tokenizer, text = kind(), "a é\ufffd😀"
    tokens, vocabulary = tokenizer.encode(text, add_special_tokens=False), Vocabulary(tokenizer)
    assert b"".join(map(vocabulary.token_bytes, tokens)).lstrip() == text.encode()
    stream = TextStream(vocabulary, [])
    assert "".join(stream.add(token, last=False) for token in tokens) == text


@given(st.lists(st.integers(0, 258), max_size=20))
def test_broken_characters_read_as_the_tokenizer_decodes_them(tokens):
    stream = TextStream(Vocabulary(TOKENIZERS[0]), [])
    text = "".join(stream.add(token, last=False) for token in tokens) + stream.add(None, last=True)
    assert text == TOKENIZERS[0].decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("byte", [0x80, 0xE2])
def test_a_run_of_broken_characters_is_sent_as_it_comes(byte):
    stream = TextStream(Vocabulary(sentencepiece()), ["stop"])
    assert [stream.add(6 + byte, last=False) for _ in range(50)][1:] == ["\ufffd"] * 49


@pytest.mark.parametrize(
    ("stop", "text"), [("<|x|>cd", "ab"), ("b<|x", "a"), ("x|>c", "ab"), ("<|x|>", "ab"), ("bc", "abcde")]
)
def test_stop_strings_match_special_tokens_as_in_stock(stop, text):
    tokenizer = byte_level()
    tokenizer.backend_tokenizer.add_special_tokens(["<|x|>"])  # As most of Llama 3's, it has no named role.
    tokens, stock = tokenizer.encode("ab<|x|>cde"), transformers.StopStringCriteria(tokenizer, stop)
    stream, sent = TextStream(Vocabulary(tokenizer), [stop]), ""
    for count, token in enumerate(tokens, 1):
        sent += stream.add(token, last=count == len(tokens))
        assert stream.stopped == stock(torch.tensor([tokens[:count]]), None).item()
        if stream.stopped:
            break
    assert sent == text
