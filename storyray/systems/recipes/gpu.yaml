# `cpu-rated` for one GPU or more: wider networks, larger batches, and sampling overlapped with
# learning. With `rewards.quality=null` it needs no download.
extends: cpu-rated
generator: {embedding: 512, hidden: 1024, dropout: 0.25}
mle: {steps: 3600, batch_size: 256, learning_rate: 0.002, weight_decay: 0.1, sampled_tokens: null}
discriminator: {hidden: 512, steps: 3000, batch_size: 256, learning_rate: 0.001}
adversarial: {steps: 600, check_every: 100, batch_size: 512, learning_rate: 0.00015, max_lag: 1}
resources: {samplers: {count: 1}, scorers: {count: 1}}
logging: {every: 50}
