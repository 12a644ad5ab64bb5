# Four tiny trials on one shared pre-training. It checks a set-up, and says nothing of quality.
recipe: smoke
space:
  adversarial.rollouts: [1, 2]
  adversarial.learning_rate: [0.0001, 0.001]
