"""Checks that a model can be scored against the checkpoint that it is said to have been made from."""

from torch import nn

from ..families.multimodal import text_model
from ..hf.checkpoint import Checkpoint

_MIN_SAME_TOKENS = 0.99  # Converters respell a few added tokens, and fill unused ids with tokens of their own.


def check_original(model: Checkpoint, original: Checkpoint) -> None:
    """Refuse an original of another kind, shape or vocabulary. No weights are read."""
    if (
        difference := _kind_difference(model, original)
        or _shape_difference(model, original)
        or _token_difference(model, original)
    ):
        raise ValueError(f"{original.name} is not the original of {model.name}: {difference}")


def common_vocab_size(model: Checkpoint, original: Checkpoint) -> int | None:
    """Return how many logits two decoders share, if one has padding that the other lacks, and otherwise None."""
    sizes = {checkpoint.config.vocab_size for checkpoint in (model, original) if checkpoint.generates}
    if len(sizes) < 2 or original.tokenizer_if_any is None:
        return None
    return min(sizes) if min(sizes) >= _MIN_SAME_TOKENS * len(original.tokenizer) else None


def _kind_difference(model: Checkpoint, original: Checkpoint) -> str | None:
    return None if model.kind == original.kind else f"its kind is {original.kind}, not {model.kind}"


def _shape_difference(model: Checkpoint, original: Checkpoint) -> str | None:
    """Only the text models are compared, since a GGUF file leaves out towers and poolers."""
    common = common_vocab_size(model, original)
    ours, theirs = _shapes(model, common), _shapes(original, common)
    name = next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None)
    return name and f"its {name} is {theirs.get(name, 'missing')}, and the model's is {ours.get(name, 'missing')}"


def _shapes(checkpoint: Checkpoint, common: int | None) -> dict[str, list[int]]:
    """Return the text model's shapes, counting only the `common` rows of the token embeddings."""
    body = text_model(checkpoint.skeleton.base_model)
    shapes = {name: list(x.shape) for name, x in body.named_parameters() if "pooler" not in name}
    for path, module in body.named_modules():
        if common and isinstance(module, nn.Embedding) and module.num_embeddings == checkpoint.config.vocab_size:
            shapes[f"{path}.weight"] = [common, module.embedding_dim]
    return shapes


def _token_difference(model: Checkpoint, original: Checkpoint) -> str | None:
    if model.tokenizer_if_any is None or original.tokenizer_if_any is None:
        return None
    ours, theirs = model.tokenizer.get_vocab(), original.tokenizer.get_vocab()
    moved = sum(ours.get(token) != index for token, index in theirs.items())
    if moved <= (1 - _MIN_SAME_TOKENS) * len(theirs):
        return None
    return f"{moved:,} of the {len(theirs):,} tokens of its vocabulary have another id in the model's, or none"
