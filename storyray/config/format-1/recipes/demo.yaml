system: endings
data: {held_out: 128}
tokenizer: {size: 640}
generator: {embedding: 64, hidden: 64}
mle: {steps: 300, batch_size: 32, learning_rate: 0.01}
discriminator: {hidden: 48, steps: 100, batch_size: 32, learning_rate: 0.005}
adversarial: {steps: 40, check_every: 10, rollouts: 4, learning_rate: 0.0005, teacher_forcing: 0.05}
logging: {validations: 2}
