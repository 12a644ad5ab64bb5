# Steers endings towards happy ones, with a sentiment classifier as a second reward. For sad ones,
# set rewards.mood.label=NEGATIVE. It needs the `pretrained` extra.
extends: cpu
rewards:
  mood:
    classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
adversarial: {steps: 60, check_every: 30, closeness: 0, fluency: 0}
