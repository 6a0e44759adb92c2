# Dolly: every weight of a Pythia model, on instruction, context and response rows.
# The precision, and whether the optimizer is offloaded, follow from the GPUs.
deployment: finetune/instruct
parameters:
  model: EleutherAI/pythia-12b
  data: databricks/databricks-dolly-15k
  lora_rank: 0
  epochs: 1
  lr: 1.0e-5
  batch_size: 64  # 8 rows for each of 8 GPUs
  max_length: 1024
  gpus: 8
  strategy: zero3
