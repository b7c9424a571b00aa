"""Tiny checkpoints with a multi-token prediction head, and that head's arithmetic in plain torch."""

import copy

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from .. import tiny

LONG = {"eos_token_id": None, "max_position_embeddings": 4096, "tie_word_embeddings": False}
_DEEPSEEK_NAMES = {
    "mtp.pre_fc_norm_embedding": "enorm",
    "mtp.pre_fc_norm_hidden": "hnorm",
    "mtp.fc": "eh_proj",
    "mtp.norm": "shared_head.norm",
}


class Head(nn.Module):
    """A head with random weights and Qwen's names. Its layer is of the kind of the model's last with attention."""

    def __init__(self, model):
        super().__init__()
        body = model.get_decoder()
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (copy.deepcopy(body.norm) for _ in range(3))
        self.fc = nn.Linear(2 * body.config.hidden_size, body.config.hidden_size, bias=False)
        self.layers = nn.ModuleList(
            [copy.deepcopy([layer for layer in body.layers if hasattr(layer, "self_attn")][-1])]
        )
        tiny.randomized(self)

    def forward(self, model, hidden, next_ids, positions):
        """Return the head's last states for `[tokens, width]` hidden states and the tokens chosen from them."""
        body = model.get_decoder()
        embeddings = self.pre_fc_norm_embedding(body.embed_tokens(torch.tensor(next_ids)))
        x = self.fc(torch.cat([embeddings, self.pre_fc_norm_hidden(hidden)], dim=-1))[None]
        mask = torch.full((len(hidden),) * 2, -torch.inf, dtype=x.dtype).triu(1)[None, None]
        positions = torch.tensor([positions])
        is_multi_axis = hasattr(body.rotary_emb, "mrope_section")
        angles = body.rotary_emb(x, positions.expand(3, 1, -1) if is_multi_axis else positions)
        return self.norm(self.layers[0](x, attention_mask=mask, position_embeddings=angles))[0]


def make_predictable(model, head):
    """Let each token mostly decide the next, in one long cycle that prompt lookup cannot guess. The head learns it."""
    body = model.get_decoder()
    for module in body.layers, head.layers:
        for name, weight in module.named_parameters():
            if any(part in name for part in ("o_proj", "out_proj", "down_proj")):
                weight *= 0.03
    model.lm_head.weight.copy_(body.embed_tokens.weight.roll(1, 0))
    head.fc.weight.mul_(0.1).add_(torch.eye(*head.fc.weight.shape))


def save(folder, model, head, naming="qwen", split_experts=False, edit=lambda tensors: None):
    """Save the model with the head's tensors among its own. `edit` may change those first."""
    tensors = {name: tensor.clone() for name, tensor in head.state_dict(prefix="mtp.").items()}
    for name in [name for name, tensor in tensors.items() if split_experts and tensor.dim() == 3]:
        path, _, parameter = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if parameter == "gate_up_proj" else [parameter]
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{path}.{expert}.{part}.weight"] = rows.clone()
    if naming == "deepseek":
        prefix = f"model.layers.{model.config.num_hidden_layers}."
        renamed = {f"{old}.weight": f"{new}.weight" for old, new in _DEEPSEEK_NAMES.items()}
        tensors = {prefix + renamed.get(name, name.removeprefix("mtp.layers.0.")): t for name, t in tensors.items()}
    edit(tensors)
    model.save_pretrained(folder)
    file = folder / "model.safetensors"
    tensors |= {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors, file, {"format": "pt"})
    return folder


def checkpoint(folder, family="qwen3_5_text", predictable=True, options=(), **saving):
    """Write a checkpoint, and return its stock model and its head."""
    model = tiny.model(family, **LONG | dict(options))
    head = Head(model)
    if predictable:
        make_predictable(model, head)
    save(folder, model, head, **saving)
    return model, head
