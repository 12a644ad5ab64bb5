recipe: narrative
search: optuna
space:
  reward.expected: {low: 0.1, high: 10, log: true}
  reward.aim: {low: 0.5, high: 10, log: true}
  reward.unexpected: {low: 0.01, high: 1, log: true}
  reward.order: {low: 1, high: 10, log: true}
  reward.theme: {low: 1, high: 10, log: true}
  reward.repeat: {low: 0.1, high: 5, log: true}
  reward.ending: {low: 0.1, high: 5, log: true}
budget: {trials: 32}
