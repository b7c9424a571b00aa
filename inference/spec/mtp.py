"""A multi-token prediction (MTP) head: one more layer, which a checkpoint may hold to guess the token after the next.

    guess = lm_head(final_norm(layer(project([embedding_norm(next token's embedding), hidden_norm(hidden state)]))))

The hidden state is the one that the model's LM head has read, after the final norm. The head shares the model's token
embedding and LM head. Its layer and its norms are of the model's own kinds, so its spec follows from the model's.
"""

from .stack import EmbeddingSpec, StackSpec
from .state import PagedKV


def mtp_stack(model: StackSpec) -> StackSpec | None:
    """Return the stack of the model's MTP head, or None if a model of this form can have none.

    Its layer is the model's last one with a KV cache and no other state. Its refs are still that layer's."""
    if not model.causal or model.final_norm is None or model.project_out is not None or model.reads_encoder:
        return None
    for layer in reversed(model.layers):
        if [type(sublayer.op.state) for sublayer in layer if sublayer.op.state is not None] == [PagedKV]:
            return StackSpec(
                model.hidden_size, EmbeddingSpec(), (layer,), ropes=model.ropes, final_norm=model.final_norm
            )
    return None
