# Trial 0: adversarial.rollouts=1
system: endings
seed: 0
precision: float32
data:
  max_stories: 2000
  held_out: 64
  max_context_tokens: 96
  max_ending_tokens: 24
tokenizer:
  kind: subwords
  size: 300
generator:
  pretrained: null
  lora_rank: null
  embedding: 4
  hidden: 4
  shared: true
  attention: true
  copying: true
  dropout: 0.1
mle:
  steps: 6
  max_epochs: 120.0
  batch_size: 8
  learning_rate: 0.01
  weight_decay: 0.05
  every_sentence: true
  without_context: 0.15
  sampled_tokens: 20
discriminator:
  encoder: null
  encoder_rate: 0.1
  embedding: null
  hidden: 4
  echoes: true
  dropout: 0.1
  mismatched: 0.3
  steps: 2
  batch_size: 4
  learning_rate: 0.002
adversarial:
  steps: 2
  d_steps: 1
  g_steps: 1
  credit: token
  rollouts: 1
  stride: 4
  group: 4
  batch_size: 4
  learning_rate: 0.0001
  discriminator_learning_rate: 0.0003
  temperature: 1.0
  baseline: prefix
  reward_scale: 1.0
  teacher_forcing: 0.1
  kl: 0.0
  shuffle_rewards: false
  max_lag: 0
  max_importance: 2.0
  check_every: 1
  max_drift: 1.5
  keep: last
rewards:
  discriminator:
    weight: 1.0
    function: null
    classifier: null
    label: null
    timeout: 60.0
    reads: ending
decoding:
  beams: 1
  length_penalty: 1.0
  guidance: 0.0
  no_repeat: null
resources:
  wait_seconds: 900.0
  stall_seconds: 30.0
  trainers:
    count: 1
    cpus: null
    gpus: null
    threads: null
  samplers:
    count: 1
    cpus: null
    gpus: null
    threads: null
  scorers:
    count: 1
    cpus: null
    gpus: null
    threads: null
  max_failures: 3
logging:
  every: 1000
  validations: 1
  checkpoint_seconds: 1000.0
