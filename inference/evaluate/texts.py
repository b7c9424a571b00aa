"""Passages from users' text, JSON-lines and CSV files."""

from pathlib import Path

from ..records import Format, Records, format_of

BUILT_IN_TEXT = Path(__file__).with_name("sample.txt")
ENCODER_TEXT = Path(__file__).with_name("encoder_sample.txt")
"""Queries, headings, numbers, code and other languages, on which quantized encoders have more error than on prose."""
CHARACTERS_PER_TOKEN = 32  # Far more than any prose needs; this bound avoids tokenising all of a large file.


def passages(path: Path) -> list[str]:
    """Return the `text` of each row of a JSON-lines or CSV file, or each line of any other. Blank ones are skipped."""
    return list(_texts(path, format_of(path)).values())


def last_word_passages(path: Path) -> list[tuple[str, str]]:
    """Return each record's text, split before its last space into a context and a target."""
    pairs = []
    for number, text in _texts(path, "jsonl").items():
        context, space, word = text.rpartition(" ")
        if not space:
            raise ValueError(f"{path}, line {number}: the text needs a space before its last word")
        pairs.append((context, space + word))
    return pairs


def _texts(path: Path, file_format: Format) -> dict[int, str]:
    """Return the texts that are not blank, by line number."""
    texts = {}
    for record in Records(path, file_format):
        if record.error:
            raise ValueError(f"{path}, line {record.line}: {record.error}")
        if record.text:
            texts[record.line] = record.text
    if not texts:
        raise ValueError(f"{path} is empty, or every text in it is blank")
    return texts
