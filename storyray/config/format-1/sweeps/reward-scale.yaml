recipe: cpu
space:
  adversarial.reward_scale: [0.1, 0.3, 1, 3, 10]
