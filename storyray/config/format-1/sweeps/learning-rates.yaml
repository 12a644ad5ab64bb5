recipe: cpu
search: optuna
space:
  adversarial.learning_rate: {low: 0.00003, high: 0.003, log: true}
  adversarial.discriminator_learning_rate: {low: 0.00003, high: 0.003, log: true}
budget: {trials: 16}
asha: {grace: 0.33}
