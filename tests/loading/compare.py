import torch

from .. import tiny


@torch.no_grad()
def answers(model):
    """Return the outputs of a padded batch and, from a decoder, greedy tokens.

    Every query of the forward attends to a key, so the results do not depend on the attention implementation.
    """
    found = [model(**tiny.padded([7, 8, 9], "right", model.device))[0]]
    batch = tiny.padded([2, 5, 9], "left", model.device)
    return [*found, model.generate(**batch, max_new_tokens=4, do_sample=False)] if model.can_generate() else found


def assert_identical(first, second):
    torch.testing.assert_close(answers(first), answers(second), rtol=0, atol=0)
