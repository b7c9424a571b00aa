import itertools

import pytest


def cases(*axes, quick):
    """Every combination, for `parametrize`. Those that are not `quick` are among the slow tests."""
    return [pytest.param(*each, marks=[] if quick(*each) else pytest.mark.slow) for each in itertools.product(*axes)]
