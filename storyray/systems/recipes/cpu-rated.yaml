# `cpu`, trained against the bundled reward, which was fitted to model-labelled ratings. It needs the
# `pretrained` extra, and downloads 270 MB. `--from` a `cpu` run takes over its pre-training.
extends: cpu
rewards:
  discriminator: {weight: 0.1}
  quality: {model: quality}
adversarial:
  steps: 120
  learning_rate: 0.0003
  kl: 0.1
  epochs: 2
  closeness: 0
  fluency: 0
  min_variety: 0.98
  min_length: 0.91
