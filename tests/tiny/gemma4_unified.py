import torch
import transformers

from tests.tiny import gemma4


def new_processor():
    return transformers.Gemma4UnifiedProcessor(
        transformers.Gemma4UnifiedAudioFeatureExtractor(),
        transformers.Gemma4UnifiedImageProcessor(),
        gemma4.tokenizer(),
        transformers.Gemma4UnifiedVideoProcessor(),
    )


def save(folder):
    processor = new_processor()
    config = transformers.Gemma4UnifiedConfig(
        text_config=gemma4.text_config(
            processor, num_key_value_heads=2, num_global_key_value_heads=1, attention_k_eq_v=True
        ),
        vision_config={"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70},
        audio_config={"audio_embed_dim": 640},
        **gemma4.token_ids(processor),
    )
    model = transformers.Gemma4UnifiedForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.embed_vision.pos_embedding, std=0.1)
    gemma4.save_with(processor, model, folder)
