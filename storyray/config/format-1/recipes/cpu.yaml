system: endings
generator: {hidden: 384}
mle: {steps: 5600, batch_size: 64, learning_rate: 0.004}
discriminator: {steps: 600, batch_size: 32, mismatched: 0.85}
adversarial:
  steps: 120
  check_every: 40
  rollouts: 2
  temperature: 0.9
  learning_rate: 0.0003
  teacher_forcing: 0.03
decoding: {beams: 3, guidance: 0.4, length_penalty: 1.3, no_repeat: 2}
resources: {samplers: {count: 2}, scorers: {count: 2}}
logging: {validations: 5}
