import transformers

from tests.tiny import causal_lm


def save(folder):
    causal_lm.save(folder)
    vision, audio = folder / "vision", folder / "audio"
    config = transformers.Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained(vision)
    transformers.BitImageProcessor().save_pretrained(vision)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    halves = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.WhisperConfig(d_model=16, init_std=0.2, **halves)
    transformers.WhisperModel(config).save_pretrained(audio)
    transformers.WhisperFeatureExtractor().save_pretrained(audio)
    causal_lm.tokenizer().save_pretrained(audio)
    return {"vision_model": str(vision), "audio_model": str(audio)}
