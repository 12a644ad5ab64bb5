# The paper's d and g: updates of the discriminator and of the generator in a round.
recipe: cpu
space:
  adversarial.d_steps: [0, 1, 3]
  adversarial.g_steps: [1, 2]
