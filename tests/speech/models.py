"""Tiny random speech encoders, in every class that their families have, and inputs for them."""

import copy
import inspect

import pytest
import torch
import transformers as tf
from transformers.models.parakeet.modeling_parakeet import ParakeetEncoderAttention

from inference import init_inference

from .. import tiny

_BLOCKS = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 72}
_WAVE = _BLOCKS | {"conv_dim": (24, 40, 20), "conv_kernel": (10, 3, 2), "conv_stride": (5, 2, 2), "vocab_size": 32}
_WAVE |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 4}
_STABLE = _WAVE | {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}
_CONFORMER = _BLOCKS | {"num_mel_bins": 16, "subsampling_conv_channels": 20, "conv_kernel_size": 5}
_CTC = {"encoder_config": _CONFORMER, "vocab_size": 33, "pad_token_id": 32}
_TRANSDUCER = _CTC | {"blank_token_id": 32, "pad_token_id": 2, "decoder_hidden_size": 24, "num_decoder_layers": 1}
_UNBIASED = {"attention_bias": False, "convolution_bias": False, "scale_input": False, "subsampling_factor": 4}

MODELS = {
    "wav2vec2": ("Wav2Vec2ForCTC", _WAVE),
    "hubert-stable": ("HubertForCTC", _STABLE | {"num_conv_pos_embeddings": 5}),
    "parakeet": ("ParakeetForCTC", _CTC),
    # The rest differ from one of those only in their head, or in an option.
    "wav2vec2-bare": ("Wav2Vec2Model", _STABLE | {"feat_extract_activation": "relu"}),
    "wav2vec2-adapter": ("Wav2Vec2ForCTC", _WAVE | {"add_adapter": True, "output_hidden_size": 40, "conv_bias": True}),
    "wav2vec2-classes": ("Wav2Vec2ForSequenceClassification", _WAVE),
    "wav2vec2-frames": ("Wav2Vec2ForAudioFrameClassification", _STABLE | {"use_weighted_layer_sum": True}),
    "wav2vec2-speakers": (
        "Wav2Vec2ForXVector",
        _WAVE | {"tdnn_dim": (16, 16), "tdnn_kernel": (2, 1), "tdnn_dilation": (1, 1)},
    ),
    "wav2vec2-pretraining": ("Wav2Vec2ForPreTraining", _WAVE),
    "hubert-bare": ("HubertModel", _WAVE | {"feat_proj_layer_norm": False, "conv_pos_batch_norm": True}),
    "hubert-classes": ("HubertForSequenceClassification", _WAVE | {"use_weighted_layer_sum": True}),
    "parakeet-bare": ("ParakeetEncoder", _CONFORMER | _UNBIASED),
    "parakeet-rnnt": ("ParakeetForRNNT", _TRANSDUCER),
    "parakeet-tdt": ("ParakeetForTDT", _TRANSDUCER),
}
MODELS = {name: (getattr(tf, kind), fields) for name, (kind, fields) in MODELS.items()}
MAIN = list(MODELS)[:3]
_PADS_WITH_NAN = "-inf" in inspect.getsource(ParakeetEncoderAttention)


def model(name, attention="eager", **options):
    kind, fields = MODELS[name]
    built = tiny.randomized(kind(kind.config_class(**copy.deepcopy(fields | options), attn_implementation=attention)))
    generator = torch.Generator().manual_seed(2)
    for module in built.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.running_mean.normal_(0, 0.5, generator=generator)
            module.num_batches_tracked += 1000
            module.running_var.uniform_(0.5, 2, generator=generator)
        if isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d) and "weight" in module._parameters:
            module.weight.normal_(0, module.weight[0].numel() ** -0.5, generator=generator)
    return built


def pair(name, device="cpu", dtype=None, **options):
    stock = model(name, **options).to(device)
    return stock, init_inference(copy.deepcopy(stock), dtype=dtype, allow_linear=False)


def inputs(stock, frames=(9, 23, 14)):
    """Return a padded batch whose rows give about so many frames. The padding is not silent."""
    if stock.main_input_name == "input_features" and _PADS_WITH_NAN:
        pytest.skip("This release of transformers gives NaN for a padded batch of Parakeet")
    is_waveform, generator = stock.main_input_name == "input_values", torch.Generator().manual_seed(1)
    lengths = torch.tensor(frames) * (20 if is_waveform else 8) + (13 if is_waveform else -3)
    audio = torch.randn(len(frames), int(lengths.max()), *([] if is_waveform else [16]), generator=generator) + 0.3
    batch = {stock.main_input_name: audio, "attention_mask": (torch.arange(audio.shape[1]) < lengths[:, None]).long()}
    if hasattr(stock, "joint"):
        batch["decoder_input_ids"] = torch.randint(32, (len(frames), 4), generator=generator)
    return {name: tensor.to(stock.device) for name, tensor in batch.items()}
