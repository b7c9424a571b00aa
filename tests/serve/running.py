"""Servers on loopback, in threads of this process, and tiny models with a tokenizer of bytes."""

import socket
import threading
import time
from contextlib import contextmanager
from itertools import pairwise

import httpx
import openai
import tokenizers
import torch
import transformers

from inference import InferenceConfig
from inference.hf.checkpoint import ALL_KINDS, Checkpoint
from inference.serve.models import Models
from inference.serve.served import Served
from inference.serve.server import Server

from .. import tiny
from ..cli.saved import CHAT_TEMPLATE

SPECIAL = ["<pad>", "<s>", "</s>"]
VOCABULARY = len(SPECIAL) + 256


def tokenizer(chat_template=CHAT_TEMPLATE):
    symbols = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: at for at, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    special = dict(zip(["pad_token", "bos_token", "eos_token"], SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **special)


def save(folder, model, **options):
    model.save_pretrained(folder)
    tokenizer(**options).save_pretrained(folder)
    return folder


def decoder(family="llama", **options):
    return tiny.model(family, **{"vocab_size": VOCABULARY, "max_position_embeddings": 256} | options)


def reciter(text):
    """Return a model that follows each byte of the text with the next, and the last with its end token."""
    model, tokens = decoder(), [*tokenizer().encode(text), 2]
    assert len(set(tokens)) == len(tokens)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight *= 0.01
        layer.mlp.down_proj.weight *= 0.01
    for token, following in pairwise(tokens):
        model.lm_head.weight[following] = 5 * model.model.embed_tokens.weight[token]
    return model


def stock_text(model, prompt, new_tokens, **options):
    ids = tokenizer()(prompt, return_tensors="pt").input_ids
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, **options)
    return tokenizer().decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Clients:
    def __init__(self, port, api_key=None):
        url = f"http://127.0.0.1:{port}"
        self.port, self.http = port, httpx.Client(base_url=url, trust_env=False, timeout=60)
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0, http_client=direct)

    def complete(self, prompt, **options):
        return self.openai.completions.create(model="tiny", prompt=prompt, **{"temperature": 0} | options)

    def chat(self, text, **options):
        options = {"messages": [{"role": "user", "content": text}], "temperature": 0} | options
        return self.openai.chat.completions.create(model="tiny", **options)

    def load(self):
        health = self.http.get("/health").json()
        return health["requests"], health["jobs"]


@contextmanager
def serving(
    folder,
    api_key=None,
    places=256,
    shutdown_timeout=60,
    *,
    others=None,
    adapters=None,
    truncate=False,
    cors_origins=(),
    **config,
):
    """Serve `folder` as "tiny", with these adapters, and the folders of `others` under their names."""
    folders = {"tiny": folder} | (others or {})
    adapters = {"tiny": {name: str(path) for name, path in (adapters or {}).items()}}
    served = [
        Served(Checkpoint(str(path), ALL_KINDS), name, adapters.get(name, {}), truncate)
        for name, path in folders.items()
    ]
    for one in served:
        one.load(InferenceConfig(**config))
    models = Models(served)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        clients = Clients(listener.getsockname()[1], api_key)
        server = Server(models, listener, api_key, places, shutdown_timeout, cors_origins)
        clients.served, clients.models, clients.server = served[0], models, server
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()

        def shut_down():
            server.stop()
            thread.join(30)
            assert not thread.is_alive()

        clients.shut_down = shut_down
        try:
            yield clients
            wait_for(lambda: not thread.is_alive() or clients.load() == (0, 0))
        finally:
            clients.http.close()
            clients.openai.close()
            shut_down()
