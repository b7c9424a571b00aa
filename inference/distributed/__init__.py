"""The processes that share a model. No other package touches torch.distributed."""
