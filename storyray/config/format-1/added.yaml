# Every setting that format 1 lacked, with the value that gives format 1's behaviour. A new setting
# needs a line here, under its system or under `sweep`.
endings:
  adversarial.clip: 0.2
  adversarial.closeness: 0
  adversarial.decay: false
  adversarial.epochs: 1
  adversarial.fluency: 0
  adversarial.min_length: 0.9
  adversarial.min_variety: 0.95
  adversarial.normalize: false
  discriminator.corrupted: 0
  discriminator.loss: classification
  rewards.NAME.model: null
  data.columns.context: null
  data.columns.ending: null
  data.columns.group: null
  data.columns.text: null
  data.encoding: utf-8
  data.ending: sentence
  data.separator: null
  data.story_per: null
  data.test: null
  data.titles: auto
  data.validation: null
narrative:
  data.columns.context: null
  data.columns.ending: null
  data.columns.group: null
  data.columns.text: null
  data.encoding: utf-8
  data.separator: null
  data.story_per: null
  data.test: null
  data.titles: auto
  data.validation: null
  rewards.NAME.model: null
sweep:
