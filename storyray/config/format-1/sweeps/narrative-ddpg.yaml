recipe: narrative
search: optuna
space:
  ddpg.actor_learning_rate: {low: 0.00003, high: 0.003, log: true}
  ddpg.critic_learning_rate: {low: 0.0001, high: 0.01, log: true}
  ddpg.discount: [0.5, 0.8, 0.9, 0.98]
  ddpg.tau: {low: 0.002, high: 0.05, log: true}
  ddpg.batch_size: [64, 128, 256]
budget: {trials: 24}
