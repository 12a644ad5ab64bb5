recipe: cpu
space:
  adversarial.d_steps: [0, 1, 3]
  adversarial.g_steps: [1, 2]
