extends: cpu
rewards:
  mood:
    classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
adversarial: {steps: 50, check_every: 50, credit: group, batch_size: 64, kl: 0.02}
