"""A tiny Llama checkpoint with random codes, whose matrices take every groupwise format."""

import torch

from inference import InferenceConfig, env
from inference.hf.api import make_engine
from inference.hf.loading.location import Location
from inference.hf.loading.prequantized import FileWeights, PrequantizedCheckpoint
from inference.weights.groupwise import VARIANTS
from inference.weights.lazy import LazyMatrix

from .. import tiny
from ..weights.random_codes import RandomCodes

SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": False}


class EveryVariant(PrequantizedCheckpoint):
    quantization = "random"

    def __init__(self):
        model = tiny.model("llama", **SIZES)
        model.config.architectures = [type(model).__name__]
        super().__init__(Location(""), "every-variant", model.config, torch.float32)
        torch.manual_seed(0)
        self.state, formats = model.state_dict(), iter(2 * VARIANTS)
        for name, weight in self.state.items():
            if weight.dim() == 2 and "1.self_attn.k_proj" not in name:
                if "up_proj" not in name:  # It shares a matrix with the gate.
                    scheme = next(formats).scheme
                order = torch.randperm(weight.shape[1]) if "1.self_attn.o_proj" in name else None
                self.state[name] = LazyMatrix(RandomCodes(scheme, *weight.shape, order), torch.float32)

    def read_weights(self, dtype):
        return FileWeights(dict(self.state), [])

    def engine(self, **settings):
        config = InferenceConfig(**settings)
        origin = self.origin(config)
        return make_engine(origin.model, [origin], config, env.read())
