"""Tiny random speech models with their processors. This Whisper has windows of one second."""

import json

import tokenizers
import torch
import transformers as tf

from ..speech import models as speech
from ..tasks import models as tasks
from .files import noise

_BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_CONTROL = [
    "endoftext",
    "startoftranscript",
    "en",
    "de",
    "translate",
    "transcribe",
    "startoflm",
    "startofprev",
    "nospeech",
    "notimestamps",
]
IDS = {name: len(_BYTES) + index for index, name in enumerate(_CONTROL)}
LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ'"]


def whisper():
    tokenizer = tf.WhisperTokenizer({symbol: index for index, symbol in enumerate(_BYTES)}, [])
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{name}|>" for name in _CONTROL]})
    tokenizer.add_tokens([f"<|{index / 50:.2f}|>" for index in range(51)])
    assert tokenizer.convert_tokens_to_ids("<|notimestamps|>") == IDS["notimestamps"]
    end = IDS["endoftext"]
    ids = {"eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": IDS["startoftranscript"]}
    model = tasks.model("whisper", vocab_size=len(tokenizer), max_source_positions=50, **ids)
    model.model.decoder.layer_norm.weight *= 20  # It is sure of its tokens, so it does not fall back on sampling.
    model.generation_config = tf.GenerationConfig(
        **ids,
        lang_to_id={f"<|{name}|>": IDS[name] for name in ("en", "de")},
        task_to_id={name: IDS[name] for name in ("translate", "transcribe")},
        no_timestamps_token_id=IDS["notimestamps"],
        is_multilingual=True,
        max_length=20,
        max_initial_timestamp_index=5,
        alignment_heads=[[1, 0], [0, 2]],
        suppress_tokens=[*range(94, 220), *range(221, 256), *range(end + 1, IDS["notimestamps"])],  # It writes ASCII.
    )
    return model, tf.WhisperProcessor(tf.WhisperFeatureExtractor(8, chunk_length=1), tokenizer)


def ctc(folder):
    (folder / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(LETTERS)}))
    model = speech.model("wav2vec2", conv_kernel=(10, 8, 8), conv_stride=(5, 8, 8))
    with torch.no_grad():
        model.lm_head.bias -= model(torch.from_numpy(noise(2) * 3.5)[None]).logits[0].mean(0)  # All are likely.
        model.lm_head.weight[4] = 2 * model.lm_head.weight[5]
        model.lm_head.bias[4] = 2 * model.lm_head.bias[5]
        model.lm_head.bias[1:4] = -100
    tokenizer = tf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    return model, tf.Wav2Vec2Processor(tf.Wav2Vec2FeatureExtractor(), tokenizer)


def save(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
