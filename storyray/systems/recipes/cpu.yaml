# For a laptop: under an hour on two cores, with no download. Its rewards are weak guides to quality,
# so its RL stays close to the MLE model. `cpu-rated` goes on from this run to better endings.
system: endings
generator: {hidden: 384}
mle: {steps: 5600, batch_size: 64, learning_rate: 0.004}
discriminator: {steps: 600, batch_size: 32, mismatched: 0.5}
adversarial:
  steps: 60
  check_every: 60
  credit: beams
  group: 8
  batch_size: 256
  learning_rate: 0.00015
  decay: true
  closeness: 1
  fluency: 0.03
  min_variety: 1.0
  min_length: 0.95
  kl: 0.4
  teacher_forcing: 0.03
decoding: {beams: 5, guidance: 0.4, length_penalty: 0.6, no_repeat: 2}
# Two processes of one thread get more from two cores than one process of two.
resources: {samplers: {count: 2}, scorers: {count: 2}}
logging: {validations: 5}
