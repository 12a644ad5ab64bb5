system: narrative
skipgram: {features: dependencies, whole_story: false, dropout: 0}
story:
  state: events
  expected: likeliest
  max_events: 16
  max_similarity: 0.999
  temperature: 0.05
  choices: 1
reward: {expected: 1, aim: 0, unexpected: 0.1, order: 0, theme: 0, repeat: 0, ending: 1}
ddpg: {steps: 160, discount: 0.3, final_noise: 0.3, target_noise: 0}
