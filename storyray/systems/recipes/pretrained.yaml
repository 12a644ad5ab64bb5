# A pretrained generator, trained against the bundled reward, within 90 minutes on two cores. It
# needs the `pretrained` extra, and downloads 270 MB.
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
discriminator: {steps: 160, batch_size: 16, learning_rate: 0.004, mismatched: 0.5}
rewards:
  discriminator: {weight: 0.1}
  quality: {model: quality}
adversarial:
  steps: 20
  g_steps: 4
  check_every: 10
  credit: beams
  group: 8
  batch_size: 128
  learning_rate: 0.0003
  decay: true
  kl: 0.1
  teacher_forcing: 0.03
decoding: {length_penalty: 0.6}
logging: {every: 5, validations: 1}
