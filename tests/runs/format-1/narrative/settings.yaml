system: narrative
seed: 0
data:
  max_stories: 24
  held_out: 100
skipgram:
  features: words
  width: 4
  whole_story: true
  dropout: 0.5
  steps: 12
  batch_size: 32
  learning_rate: 0.02
story:
  state: summary
  expected: mean
  max_events: 8
  max_similarity: 0.28
  temperature: 0.15
  choices: 3
reward:
  expected: 1.0
  aim: 3.0
  unexpected: 0.05
  order: 4.0
  stride: 1.15
  theme: 3.0
  repeat: 0.5
  ending: 0.5
  goal: 5.0
  goal_event: null
ddpg:
  steps: 2
  episodes: 6
  updates_per_step: 0.25
  batch_size: 16
  replay: 20
  hidden: 4
  actor_learning_rate: 0.0003
  critic_learning_rate: 0.001
  discount: 0.9
  tau: 0.01
  noise: 1.0
  final_noise: 0.15
  noise_half_life: 20
  target_noise: 0.15
  check_every: 2
resources:
  runners: 1
  threads: 1
  wait_seconds: 900
logging:
  every: 1
  validations: 1
  checkpoint_seconds: 120
