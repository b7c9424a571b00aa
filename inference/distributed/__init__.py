"""Tensor parallelism: the ranks that share a model. No other package uses torch.distributed."""
