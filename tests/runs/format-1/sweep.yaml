recipe: smoke
settings:
  precision: float32
  tokenizer: {size: 300}
  generator: {embedding: 4, hidden: 4}
  mle: {steps: 6, batch_size: 8, sampled_tokens: 20}
  discriminator: {hidden: 4, steps: 2, batch_size: 4}
  adversarial: {steps: 2, check_every: 1, batch_size: 4, keep: last}
  logging: {every: 1000, validations: 1, checkpoint_seconds: 1000}
space:
  adversarial.rollouts: [1, 2]
