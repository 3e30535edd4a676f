"""What the checkpoints of both Qwen Omni families have in common."""

import json
import re

import torch
import transformers
from safetensors.torch import save_file

from tests.tiny import causal_lm

_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "audio_token": "<|audio_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
VOCABULARY = causal_lm.VOCABULARY + 16
TINY_AUDIO = {
    "d_model": 16,
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 16,
}


def tokenizer():
    core = causal_lm.tokenizer().backend_tokenizer
    core.add_special_tokens(["<|im_start|>", *_TOKENS.values()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<s>", extra_special_tokens=dict(_TOKENS)
    )


def token_ids():
    """The thinker config's keys."""
    ids = tokenizer().convert_tokens_to_ids(list(_TOKENS.values()))
    names = (name.replace("bos", "start").replace("eos", "end") + "_id" for name in _TOKENS)
    return dict(zip(names, ids, strict=True))


def save(folder, thinker, model_type, preprocessor):
    """The Hub has the thinker beside a talker, and one file for all three preprocessors."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = {"talker.model.norm.weight": torch.ones(4)}
    for name, weight in thinker.state_dict().items():
        weights |= as_on_the_hub(name, weight)
    weights = {name: weight.clone() for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = {"model_type": model_type, "thinker_config": thinker.config.to_dict()}
    (folder / "config.json").write_text(json.dumps(config))
    shared = {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": 128,
        "image_processor_type": "Qwen2VLImageProcessor",
        "min_pixels": 3136,
        "max_pixels": 12845056,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(shared | preprocessor))
    tokenizer().save_pretrained(folder)


def as_on_the_hub(name, weight):
    name = re.sub(r"^model\.(?=visual|audio_tower)", "", name).replace("language_model.", "")
    path, _, last = f"thinker.{name}".rpartition(".")
    if not path.endswith(".experts"):
        return {f"{path}.{last}": weight}
    halves = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
    return {
        f"{path}.{index}.{half}.weight": part
        for index, expert in enumerate(weight)
        for half, part in zip(halves, expert.chunk(len(halves)), strict=True)
    }
