"""A server of a tiny model that reasons, calls a tool if it has one, and then answers, under Qwen3's template."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import tokenizers
import torch

from inference.serve.gate import Ticket

from ..hf import real_templates
from . import running

REASONING, ARGUMENTS, ANSWER = "I should ask.", '{"city": "Oslo"}', '{"sky": "clear"}'
_CALL = ["<think>", "I should", " ask.", "</think>", "<tool_call>", '\n{"name": "weather", "arguments": {"city":']
_SCRIPTS = [["\n", *_CALL, ' "Oslo"}}\n', "</tool_call>"], [" ", '{"sky":', ' "clear"}']]
"""The model sees only its last token. Each list has the end of a prompt, and then the tokens of the reply."""


def tokenizer():
    result = real_templates.tokenizer("qwen3")
    result.chat_template += "{{ ' ' if not tools or messages[-1].role == 'tool' }}"
    pieces = [piece for script in _SCRIPTS for piece in script[1:]]
    result.add_tokens([tokenizers.AddedToken(piece, normalized=False) for piece in pieces])
    return result


def save(folder):
    vocabulary = tokenizer()
    model = running.decoder(vocab_size=len(vocabulary), max_position_embeddings=4096)
    model.generation_config.eos_token_id = vocabulary.eos_token_id
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight *= 0
        layer.mlp.down_proj.weight *= 0
    model.model.norm.weight.fill_(1)
    scripts = [vocabulary.encode("".join(script) + vocabulary.eos_token) for script in _SCRIPTS]
    steps = [step for script in scripts for step in pairwise(script)]
    for (token, following), direction in zip(steps, torch.eye(model.config.hidden_size), strict=False):
        model.model.embed_tokens.weight[token] = direction
        model.lm_head.weight[following] += 10 * direction
    model.save_pretrained(folder)
    vocabulary.save_pretrained(folder)
    return folder


@contextmanager
def serving(folder):
    """Also keep the text of each prompt that reaches the model, in `prompts`."""
    submit, decode = Ticket.submit, tokenizer().decode

    def recording(ticket, job):
        if ticket.model.served is clients.served:
            clients.prompts.append(decode(job.prompts[0].token_ids))
        submit(ticket, job)

    with running.serving(save(folder)) as clients, mock.patch.object(Ticket, "submit", recording):
        clients.prompts = []
        yield clients
