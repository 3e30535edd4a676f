"""The Hub's checkpoint predates transformers' classes, and its files keep the older names."""

import json

import transformers
from safetensors.torch import load_file, save_file

from tests.tiny import causal_lm

_OWN_CODE = "NemotronH_Nano_Omni_Reasoning_V3"
_MARKERS = [
    "<|im_start|>",
    "<img>",
    "<image>",
    "</img>",
    "<so_start>",
    "<so_embedding>",
    "<so_end>",
]
_DECODER = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*EM*E",
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "mamba_num_heads": 4,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 8,
    "chunk_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 32,
    "initializer_range": 0.1,
}
_VISION = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_img_size": 128,
    "video_temporal_patch_size": 2,
}
_SOUND = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "conv_kernel_size": 1,  # Untrained, the real 9 would smear a sound over 0.7 s.
    "convolution_bias": False,
    "subsampling_conv_channels": 8,
    "num_mel_bins": 128,
    "projection_hidden_size": 32,
    "projection_bias": False,
    "initializer_range": 0.2,
}
_PREPROCESSOR = {
    "image_processor_type": f"{_OWN_CODE}ImageProcessor",
    "auto_map": {"AutoProcessor": f"processing.{_OWN_CODE}Processor"},
    "patch_size": 16,
    "downsample_ratio": 0.5,
    "norm_mean": [0.48, 0.46, 0.41],
    "norm_std": [0.27, 0.26, 0.28],
    "min_num_patches": 1024,
    "max_num_patches": 13312,
    "max_model_len": 16384,
}


def save_readers(folder):
    """Save the files of the tokenizer and the processor, and return the tokenizer."""
    tokenizer = causal_lm.tokenizer()
    tokenizer.add_tokens(_MARKERS, special_tokens=True)
    tokenizer.add_tokens([" sampled at ", " seconds", " and frame ", "Frame "])  # for short labels
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_PREPROCESSOR))
    return tokenizer


def save(folder):
    tokenizer = save_readers(folder)
    keys = {
        "llm_config": _DECODER | {"vocab_size": len(tokenizer)},
        "vision_config": _VISION,
        "sound_config": _SOUND,
        "vit_hidden_size": _VISION["hidden_size"],
        "projector_hidden_size": 32,
        "video_pruning_rate": 0.7,
        "img_context_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "sound_context_token_id": tokenizer.convert_tokens_to_ids("<so_embedding>"),
    }
    config = transformers.NemotronH_Omni_Reasoning_V3_Config(**keys)
    transformers.NemotronH_Omni_Reasoning_V3(config).save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    absent = (".lambda1", ".summary_idxs")
    weights = {name: one for name, one in weights.items() if not name.endswith(absent)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    keys |= {
        "model_type": _OWN_CODE,
        "auto_map": {"AutoConfig": f"configuration.{_OWN_CODE}_Config"},
        "torch_dtype": "bfloat16",
        "sound_config": _SOUND | {"model_type": "parakeet"},
    }
    (folder / "config.json").write_text(json.dumps(keys))
