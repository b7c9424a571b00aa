import itertools

import pytest


def cases(*axes, quick):
    """Return every combination of the axes, for `parametrize`. A case that `quick` rejects is marked slow."""
    return [pytest.param(*case, marks=[] if quick(*case) else pytest.mark.slow) for case in itertools.product(*axes)]
