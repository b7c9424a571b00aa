"""Passages from users' text and JSON-lines files."""

import json
from pathlib import Path

BUILT_IN_TEXT = Path(__file__).with_name("sample.txt")
ENCODER_TEXT = Path(__file__).with_name("encoder_sample.txt")
"""Queries, headings, numbers, code and other languages, on which quantized encoders have more error than on prose."""
CHARACTERS_PER_TOKEN = 32  # Far more than any prose needs; this bound avoids tokenising all of a large file.


def passages(path: Path) -> list[str]:
    """Return the `text` of each record of a JSON-lines file, or each line of any other file. Blank ones are skipped."""
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return list(_records(path).values())
    return list(_lines(path).values())


def last_word_passages(path: Path) -> list[tuple[str, str]]:
    """Return each record's text, split before its last space into a context and a target."""
    pairs = []
    for number, text in _records(path).items():
        context, space, word = text.rpartition(" ")
        if not space:
            raise ValueError(f"{path}, line {number}: the text needs a space before its last word")
        pairs.append((context, space + word))
    return pairs


def checked(text: str, name: str, fault: str) -> str:
    """Return `text`, or raise ValueError if it holds a lone surrogate, for which tokenizers give an obscure error.
    Python also represents the undecodable bytes of a command-line argument as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not UTF-8 text: character {error.start + 1} is {fault}") from None
    return text


def _lines(path: Path) -> dict[int, str]:
    """Return the lines that are not blank, by line number."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (see byte {error.start}): save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it holds NUL bytes): save it as UTF-8")
    # Not splitlines(), which also cuts at separators that a JSON string may hold.
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise ValueError(f"{path} is empty")
    return lines


def _records(path: Path) -> dict[int, str]:
    texts = {}
    for number, line in _lines(path).items():
        expected = f'{path}, line {number}: expected one JSON object a line, like {{"text": "..."}}'
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{expected}, but it is not valid JSON ({error.msg}, column {error.colno})") from None
        if not isinstance(record, dict) or "text" not in record:
            found = f"the keys {list(record)[:8]}" if isinstance(record, dict) else "another JSON value"
            raise ValueError(f"{expected}, but found {found}")
        if not isinstance(record["text"], str):
            raise ValueError(f'{expected}, but its "text" is not a string')
        if text := checked(record["text"].strip(), f'{path}, line {number}: "text"', "half of a surrogate pair"):
            texts[number] = text
    if not texts:
        raise ValueError(f'{path} is empty: every "text" is blank')
    return texts
