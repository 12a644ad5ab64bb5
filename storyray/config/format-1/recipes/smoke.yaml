system: endings
data: {max_stories: 2000, held_out: 64, max_context_tokens: 96, max_ending_tokens: 24}
tokenizer: {size: 1024}
generator: {embedding: 48, hidden: 48}
mle: {steps: 120, max_epochs: 120, batch_size: 32, learning_rate: 0.01}
discriminator: {hidden: 32, steps: 30, batch_size: 32}
adversarial: {steps: 10, check_every: 5, rollouts: 2, batch_size: 16, teacher_forcing: 0.1}
logging: {every: 5, validations: 2, checkpoint_seconds: 1}
