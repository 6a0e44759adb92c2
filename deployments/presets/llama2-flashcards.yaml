# A short LoRA run of Llama 2 on medical flashcards, on CPUs. The model is gated, so it needs a Hub token.
deployment: finetune/instruct
parameters:
  model: meta-llama/Llama-2-7b-hf
  data: medalpaca/medical_meadow_medical_flashcards
  validation_fraction: 0.2
  lora_rank: 8
  lora_alpha: 16
  lora_dropout: 0.1
  lora_targets: [q_proj, v_proj]
  lr: 2.0e-5
  max_steps: 10
  gpus: 0
