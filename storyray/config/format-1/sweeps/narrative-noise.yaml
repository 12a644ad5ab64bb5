recipe: narrative
space:
  ddpg.noise: [0.3, 1]
  ddpg.final_noise: [0.05, 0.15, 0.3]
