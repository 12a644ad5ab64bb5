recipe: smoke
space:
  adversarial.rollouts: [1, 2]
  adversarial.learning_rate: [0.0001, 0.001]
