"""Tiny random encoder-decoders and vision models, in every class that their families have, and inputs for them."""

import copy
import inspect

import torch
import transformers as tf

from inference import init_inference

from .. import tiny

_TOKENS = {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_T5 = _TOKENS | {"d_model": 48, "d_kv": 16, "num_heads": 4, "d_ff": 72, "num_layers": 3, "num_decoder_layers": 2}
_T5 |= {"decoder_start_token_id": 0, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 6}
_FLAN = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_BOTH = _TOKENS | {"d_model": 48, "decoder_start_token_id": 1, "encoder_layers": 3, "decoder_layers": 2}
_BOTH |= {"encoder_attention_heads": 3, "decoder_attention_heads": 4, "encoder_ffn_dim": 72, "decoder_ffn_dim": 40}
_BART = _BOTH | {"max_position_embeddings": 96}
_MARIAN = _BART | {"scale_embedding": True, "activation_function": "swish", "forced_eos_token_id": 2}
_WHISPER = _BOTH | {"num_mel_bins": 8, "max_source_positions": 70, "max_target_positions": 40}
_WHISPER |= {"suppress_tokens": None, "begin_suppress_tokens": None}
_BLOCKS = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_DINO = _BLOCKS | {"image_size": 12, "patch_size": 4}
_VISION = _DINO | {"intermediate_size": 72}
_TEXT = _TOKENS | _BLOCKS | {"intermediate_size": 40, "max_position_embeddings": 16, "eos_token_id": 7}
_TOWERS = {"text_config": _TEXT, "vision_config": _VISION | {"num_attention_heads": 3}}

MODELS = {
    "t5": (tf.T5ForConditionalGeneration, _T5),
    "flan-t5": (tf.T5ForConditionalGeneration, _FLAN),
    "mt5": (tf.MT5ForConditionalGeneration, _T5),
    "bart": (tf.BartForConditionalGeneration, _BART),
    "mbart": (tf.MBartForConditionalGeneration, _BART | {"scale_embedding": True}),
    "marian": (tf.MarianMTModel, _MARIAN),
    "whisper": (tf.WhisperForConditionalGeneration, _WHISPER),
    "t5-encoder": (tf.T5EncoderModel, _T5),
    "vit": (tf.ViTForImageClassification, _VISION | {"num_labels": 9}),
    "dinov2": (tf.Dinov2Model, _DINO),
    "dinov3": (tf.DINOv3ViTModel, _VISION | {"num_register_tokens": 2}),
    "clip": (tf.CLIPModel, _TOWERS),
    "siglip": (tf.SiglipModel, _TOWERS),
    # The rest differ from one of those only in their head, or in an option.
    "marian-two-vocabularies": (
        tf.MarianMTModel,
        _MARIAN | {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 120},
    ),
    "t5-bare": (tf.T5Model, _T5),
    "t5-sequences": (tf.T5ForSequenceClassification, _T5),
    "t5-tokens": (tf.T5ForTokenClassification, _T5),
    "t5-spans": (tf.T5ForQuestionAnswering, _T5),
    "mt5-encoder": (tf.MT5EncoderModel, _T5),
    "bart-bare": (tf.BartModel, _BART),
    "bart-sequences": (tf.BartForSequenceClassification, _BART),
    "mbart-spans": (tf.MBartForQuestionAnswering, _BART),
    "whisper-bare": (tf.WhisperModel, _WHISPER),
    "whisper-sounds": (tf.WhisperForAudioClassification, _WHISPER | {"use_weighted_layer_sum": True}),
    "vit-bare": (tf.ViTModel, _VISION | {"qkv_bias": False, "hidden_act": "relu"}),
    "vit-masked": (tf.ViTForMaskedImageModeling, _VISION | {"encoder_stride": 4}),
    "dinov2-swiglu": (tf.Dinov2ForImageClassification, _DINO | {"use_swiglu_ffn": True, "mlp_ratio": 2}),
    "dinov2-backbone": (tf.Dinov2Backbone, _DINO | {"out_indices": [1, 2]}),
    "dinov3-backbone": (
        tf.DINOv3ViTBackbone,
        _VISION | {"out_indices": [1, 2], "use_gated_mlp": True, "key_bias": True},
    ),
    "clip-first-configs": (tf.CLIPTextModelWithProjection, _TEXT | {"eos_token_id": 2}),
    "clip-text": (tf.CLIPTextModel, _TEXT),
    "clip-vision": (tf.CLIPVisionModelWithProjection, _VISION),
    "clip-classes": (tf.CLIPForImageClassification, _TOWERS),
    "siglip-text": (tf.SiglipTextModel, _TEXT),
    "siglip-vision": (tf.SiglipVisionModel, _VISION),
    "siglip-classes": (tf.SiglipForImageClassification, _TOWERS),
}
MAIN = list(MODELS)[:13]
GENERATING = MAIN[:7]


def model(name, **options):
    kind, fields = MODELS[name]
    config = kind.config_class(**copy.deepcopy(fields | options), attn_implementation="eager")
    built = kind(config)
    if name == "flan-t5":
        built.lm_head.weight = torch.nn.Parameter(built.lm_head.weight.clone())
    tiny.randomized(built)
    for path, weight in built.named_parameters():
        if path.endswith(".q.weight"):  # As in the real T5, which does not scale its scores.
            weight *= config.d_kv**-0.5
    if name.startswith("marian"):
        built.final_logits_bias.copy_(torch.arange(built.final_logits_bias.numel()).sin())
    return built


def pair(name, device="cpu", dtype=None, **options):
    stock = model(name, **options).to(device)
    return stock, init_inference(copy.deepcopy(stock), dtype=dtype, allow_linear=False)


def source(stock, side="right", lengths=(3, 12, 9)):
    """Return a batch of `len(lengths)` inputs for the model's forward, without decoder inputs."""
    names, generator = inspect.signature(type(stock).forward).parameters, torch.Generator().manual_seed(1)
    inputs = {}
    if "input_ids" in names:
        inputs = tiny.padded(lengths, side)
        end = stock.config.get_text_config().eos_token_id
        inputs["input_ids"][range(len(lengths)), [length - 1 for length in lengths] if side == "right" else -1] = end
    if "pixel_values" in names:
        inputs["pixel_values"] = torch.randn(len(lengths), 3, 12, 12, generator=generator)
    if "input_features" in names:
        inputs["input_features"] = torch.randn(len(lengths), 8, 140, generator=generator)
    return {name: tensor.to(stock.device) for name, tensor in inputs.items()}


def inputs(stock, side="right"):
    batch = source(stock, side)
    if stock.config.is_encoder_decoder and "Classification" not in type(stock).__name__:
        batch["decoder_input_ids"] = tiny.padded([5] * 3, "right", stock.device)["input_ids"]
    return batch


def answer(output):
    """Return an output's main tensor. For two towers it is their embeddings, which say more than their few logits."""
    if "feature_maps" in output:
        return torch.stack(output.feature_maps)
    return torch.cat([output.text_embeds, output.image_embeds], 1) if "logits_per_image" in output else output[0]
