import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"
EXAMPLES = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def test_the_page_has_examples():
    assert len(EXAMPLES) >= 7


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_passes_its_assertions(example):
    assert "assert" in example
    exec(example, {})
