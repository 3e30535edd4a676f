family: nemotron_omni
model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
size:
  layers: 52  # 23 Mamba, 23 of experts and 6 of attention
  hidden: 2688
  layer_parameters: 593.7
  active_layer_parameters: 55.3
  other_parameters: 1790.0
  attention_width: 472.6  # 4096 in 6 layers of 52
  audio_tokens_per_s: 12.5
  video_tokens_per_s: 101  # 70 with frames of 336x224, and an estimated 31 in their labels
  tower_gflop_per_s: 420  # an estimate, from the towers' shapes
  download_gb: 66.0  # an estimate
  working_vectors: 128  # Mamba layers without their optional kernels
