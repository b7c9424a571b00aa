import pytest

from inference.evaluate import texts

TEXTS = ["Café au lait", "two\u2028 lines"]
RECORDS = '{"text": "Café au lait"}\n{"id": 2, "text": "two\u2028 lines"}\n'
AS_SAVED = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \t\n"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("change", AS_SAVED.values(), ids=AS_SAVED)
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "A.JSONL"])
def test_boms_line_endings_and_blank_lines_do_not_change_the_passages(tmp_path, name, change):
    path = tmp_path / name
    path.write_bytes(change("\n".join(TEXTS) + "\n" if name == "a.txt" else RECORDS).encode())
    assert texts.passages(path) == TEXTS
    if name != "a.txt":
        assert texts.last_word_passages(path) == [("Café au", " lait"), ("two\u2028", " lines")]


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n\r\n", "is empty"),
        (b'{"text": " "}', "is empty"),
        (RECORDS.encode("utf-16"), "not UTF-8"),
        ('{"text": "a b"}'.encode("utf-16-le"), "not UTF-8"),
        ('{"text": "é b"}'.encode("cp1252"), "not UTF-8"),
        (b'{"text": "a b"}\n\n{"text": "c', "line 3: .* not valid JSON"),
        (b'{"Text": "a b"}', r"line 1: .* the keys \['Text'\]"),
        (b'[{"text": "a b"}]', "line 1: expected one JSON object a line"),
        (rb'{"text": "a \ud83d b"}', "line 1: .* character 3 is half of a surrogate pair"),
        (b'{"text": null}', "line 1: .* not a string"),
        (b'{"text": "a b"}\n{"text": "word"}', "line 2: the text needs a space"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, cause):
    path = tmp_path / "bad.jsonl"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.jsonl.*{cause}"):
        texts.last_word_passages(path)
