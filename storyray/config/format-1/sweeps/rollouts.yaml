recipe: cpu
space:
  adversarial.rollouts: [1, 2, 4, 8]
asha: {grace: 1}
