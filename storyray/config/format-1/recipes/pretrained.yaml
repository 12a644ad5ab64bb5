system: endings
data: {held_out: 128}
generator: {pretrained: HuggingFaceTB/SmolLM2-135M, lora_rank: 16}
mle:
  steps: 380
  max_epochs: 3
  batch_size: 16
  learning_rate: 0.001
  weight_decay: 0
  without_context: 0.25
  sampled_tokens: 4096
discriminator:
  encoder: sentence-transformers/all-MiniLM-L6-v2
  steps: 70
  batch_size: 16
  learning_rate: 0.001
  mismatched: 0.6
adversarial:
  steps: 20
  check_every: 20
  credit: group
  batch_size: 32
  temperature: 0.9
  learning_rate: 0.0001
  teacher_forcing: 0.03
logging: {every: 5, validations: 1}
