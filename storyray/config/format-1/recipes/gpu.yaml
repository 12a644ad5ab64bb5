system: endings
generator: {embedding: 512, hidden: 1024, dropout: 0.25}
mle: {steps: 3600, batch_size: 256, learning_rate: 0.002, weight_decay: 0.1, sampled_tokens: null}
discriminator: {hidden: 512, steps: 3000, batch_size: 256, learning_rate: 0.001, mismatched: 0.85}
adversarial:
  steps: 1000
  batch_size: 128
  rollouts: 8
  temperature: 0.9
  teacher_forcing: 0.03
  max_lag: 1
decoding: {beams: 3, guidance: 0.4, length_penalty: 1.3, no_repeat: 2}
logging: {every: 50}
