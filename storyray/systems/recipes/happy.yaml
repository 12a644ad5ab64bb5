# Steers endings towards happy ones, with a sentiment classifier as a second reward. For sad ones,
# set rewards.mood.label=NEGATIVE. It needs the `pretrained` extra.
extends: cpu
rewards:
  mood:
    classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
adversarial:
  steps: 50
  check_every: 50
  credit: group
  group: 4
  batch_size: 64
  temperature: 0.9
  learning_rate: 0.0003
  decay: false
  normalize: false
  closeness: 0
  fluency: 0
  kl: 0.02
