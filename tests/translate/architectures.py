"""Tiny random models of transformers and torch, with inputs of any shape."""

from typing import NamedTuple

import torch
import transformers

VOCABULARY = 50
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_BERT = _SIZES | {"intermediate_size": 24}
_LLAMA = _BERT | {"num_key_value_heads": 1, "pad_token_id": 0}
_VISION = {k: v for k, v in _BERT.items() if k != "vocab_size"} | {
    "image_size": 8,
    "patch_size": 4,
}
_BART = {
    "vocab_size": VOCABULARY,
    "d_model": 16,
    **{f"{x}_layers": 2 for x in ("encoder", "decoder")},
    **{f"{x}_attention_heads": 2 for x in ("encoder", "decoder")},
    **{f"{x}_ffn_dim": 24 for x in ("encoder", "decoder")},
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def ids(batch, length):
    return torch.randint(3, VOCABULARY, (batch, length))


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length - 1 :] = length == 1
    return {"input_ids": ids(batch, length), "attention_mask": mask}


def causal(batch, length):
    return text(batch, length) | {"use_cache": False}


def pair(batch, length):
    return causal(batch, length) | {"decoder_input_ids": ids(batch, length + 2)}


def image(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 8, 8)}


def any_image(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 8 * length, 6 * length)}


def speech(batch, length):
    return {
        "input_features": torch.randn(batch, 6, 20),
        "decoder_input_ids": ids(batch, length),
        "use_cache": False,
    }


def sound(batch, length):
    return {"input_values": torch.randn(batch, 20 * length)}


class Architecture(NamedTuple):
    name: str
    config: dict
    inputs: object
    has_any_length: bool = True

    def build(self):
        cls = getattr(transformers, self.name)
        torch.manual_seed(0)
        model = cls(cls.config_class(**self.config)).eval()
        with torch.no_grad():  # Biases of 0 and scales of 1 would hide mistakes.
            for x in model.parameters():
                x += 0.1 * torch.randn_like(x)
        return model


MAIN = [
    Architecture("BertForMaskedLM", _BERT, text),
    Architecture("RobertaModel", _BERT, text),
    Architecture("ViTForImageClassification", _VISION, image),
    Architecture(
        "CLIPModel",
        {"text_config": _BERT | _TOKENS, "vision_config": _VISION, "projection_dim": 8},
        lambda batch, length: text(batch, length) | image(batch + 1, length),
    ),
    Architecture(
        "ResNetForImageClassification",
        {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 2]},
        any_image,
    ),
    Architecture(
        "T5ForConditionalGeneration",
        {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 24}
        | {"num_layers": 2, "num_heads": 2},
        pair,
    ),
    Architecture(
        "WhisperForConditionalGeneration",
        _BART
        | _TOKENS
        | {"num_mel_bins": 6, "max_source_positions": 10, "decoder_start_token_id": 1},
        speech,
    ),
    Architecture(
        "MambaForCausalLM",
        {"vocab_size": VOCABULARY, "hidden_size": 8, "num_hidden_layers": 2}
        | {"state_size": 4},
        causal,
        has_any_length=False,
    ),
    Architecture("BloomForCausalLM", _SIZES, causal),
    Architecture("GPTJForCausalLM", _SIZES | _TOKENS | {"rotary_dim": 4}, causal),
    Architecture(
        "OPTForCausalLM", _SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16}, causal
    ),
]

MORE = [
    Architecture("AlbertModel", _BERT | {"embedding_size": 8}, text),
    Architecture("BartForConditionalGeneration", _BART, pair),
    Architecture(
        "ConvNextModel",
        {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [2, 2]},
        any_image,
    ),
    Architecture(
        "DebertaV2Model",
        _BERT
        | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
        | {"position_buckets": 8},
        text,
    ),
    Architecture("Dinov2Model", _VISION, image),
    Architecture(
        "DistilBertForSequenceClassification", _SIZES | {"hidden_dim": 24}, text
    ),
    Architecture("FalconForCausalLM", _SIZES, causal),
    Architecture("GPT2LMHeadModel", _SIZES | _TOKENS, causal),
    Architecture("LlamaForCausalLM", _LLAMA, causal),
    Architecture("MixtralForCausalLM", _LLAMA | {"num_local_experts": 4}, causal),
    Architecture(
        "ModernBertModel",
        _BERT | _TOKENS | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
        text,
    ),
    Architecture("MPNetModel", _BERT, text),
    Architecture("MobileNetV2Model", {"depth_multiplier": 0.1, "min_depth": 8}, image),
    Architecture(
        "SwinModel",
        {"image_size": 8, "patch_size": 1, "embed_dim": 8, "window_size": 2}
        | {"depths": [2, 2], "num_heads": [2, 2]},
        image,
    ),
    Architecture(
        "Wav2Vec2ForCTC",
        _BERT
        | {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        sound,
    ),
]
