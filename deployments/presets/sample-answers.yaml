# Several answers to each prompt. Give it `model`, `data` and, if you like, `output`.
deployment: predict/batch
parameters:
  samples: 3
  temperature: 0.7
  max_new_tokens: 256
