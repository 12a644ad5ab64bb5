extends: pretrained
data: {held_out: 1000}
generator: {pretrained: HuggingFaceTB/SmolLM2-1.7B, lora_rank: 32}
mle: {steps: 4000, batch_size: 16, learning_rate: 0.0003}
discriminator: {steps: 2000, batch_size: 64}
adversarial: {steps: 500, check_every: 50, learning_rate: 0.00002, max_lag: 1}
logging: {every: 20, validations: 5}
