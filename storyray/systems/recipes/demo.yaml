# What `storyray demo` trains on the generated sample. MLE stops early, so that RL has work to do.
system: endings
data: {held_out: 128}
tokenizer: {size: 640}
generator: {embedding: 64, hidden: 64}
mle: {steps: 75, batch_size: 32, learning_rate: 0.01}
discriminator: {hidden: 48, steps: 150, batch_size: 32, learning_rate: 0.005, mismatched: 0.5}
adversarial:
  steps: 60
  check_every: 20
  credit: group
  group: 8
  batch_size: 128
  temperature: 0.6
  learning_rate: 0.001
logging: {validations: 2}
