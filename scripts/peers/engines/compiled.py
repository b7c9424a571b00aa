"""transformers under torch.compile: static shapes, a static cache, and frozen weights that Inductor may prepack."""

from typing import Any

import numpy as np
import torch
import torch._inductor.config
from transformers import StaticCache

from ..catalog import DECODE_STEPS, WORKLOADS
from .stock import Stock

DECODE_PROMPT = WORKLOADS["decode-1"].length


class Compiled(Stock):
    def convert(self, model: Any, weight_format: str) -> Any:
        model = super().convert(model, weight_format)
        torch.compiler.reset()
        torch._inductor.config.freezing = True
        base = model.base_model
        eager = base.forward
        compiled = torch.compile(eager, dynamic=False)

        def forward(*args: Any, **kwargs: Any) -> Any:
            # A decode workload does not time its prompt, which is therefore not worth a graph.
            ids = args[0] if args else kwargs["input_ids"]
            return (eager if ids.shape[1] == DECODE_PROMPT else compiled)(*args, **kwargs)

        base.forward = forward
        self.caches: dict[tuple[int, ...], StaticCache] = {}
        self.description += ", Inductor with freezing"
        return model

    def generate_options(self, ids: np.ndarray) -> dict[str, Any]:
        if ids.shape not in self.caches:
            config = self.model.config
            heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
            width = config.hidden_size // config.num_attention_heads
            cache = StaticCache(config, max_cache_len=ids.shape[1] + DECODE_STEPS + 1)
            # Allocate now: a cache that allocates inside the graph makes the graph compile twice.
            cache.early_initialization(len(ids), heads, width, self.model.dtype, self.model.device)
            self.caches[ids.shape] = cache
        self.caches[ids.shape].reset()
        return {"past_key_values": self.caches[ids.shape]}

    @torch.no_grad()
    def logits(self, ids: np.ndarray) -> np.ndarray:
        # Through generate, so that it is the timed prefill graph that is checked, and no other is compiled.
        hidden: list[torch.Tensor] = []
        with self.model.base_model.register_forward_hook(lambda _module, _inputs, out: hidden.append(out[0])):
            self.generate(np.resize(ids, (1, WORKLOADS["prefill-512"].length)), 1, lambda: None)
        return self.model.get_output_embeddings()(hidden[0][:, : ids.shape[1]]).float().numpy()


RUNNER = Compiled
