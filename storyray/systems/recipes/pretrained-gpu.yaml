# A larger pretrained generator, for a GPU of 48 GB or for one of 24 GB in each role.
extends: pretrained
data: {held_out: 1000}
generator: {pretrained: HuggingFaceTB/SmolLM2-1.7B, lora_rank: 32}
mle: {steps: 4000, batch_size: 16, learning_rate: 0.0003}
discriminator: {steps: 2000, batch_size: 64, learning_rate: 0.002}
adversarial: {steps: 125, check_every: 25, learning_rate: 0.0001, max_lag: 1}
logging: {every: 5, validations: 5}
