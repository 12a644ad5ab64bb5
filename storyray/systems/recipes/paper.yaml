# Li et al. (2018), section 2, and nothing more. The paper gives no sizes or rates; docs/method.md
# lists these.
system: endings
tokenizer: {kind: words, size: 10240}
generator: {embedding: 256, hidden: 256, shared: false, attention: false, copying: false, dropout: 0.1}
mle: {steps: 3000, batch_size: 64, every_sentence: false, without_context: 0, sampled_tokens: null}
discriminator:
  embedding: 128
  hidden: 128
  echoes: false
  loss: classification
  corrupted: 0
  mismatched: 0
  steps: 400
adversarial:
  steps: 200
  d_steps: 1
  g_steps: 1
  rollouts: 4
  baseline: running_mean
  normalize: false
  teacher_forcing: 0
  kl: 0
decoding: {beams: 5, length_penalty: 0, guidance: 0}
