# The paper's M. The time that each trial took is beside its score.
recipe: cpu
settings:
  adversarial: {credit: token, batch_size: 32}
space:
  adversarial.rollouts: [1, 2, 4, 8]
asha: {grace: 1}
