# Every setting that format 1 lacked, with the value that gives format 1's behaviour. A new setting
# needs a line here, under its system or under `sweep`.
endings:
  rewards.NAME.model: null
narrative:
  rewards.NAME.model: null
sweep:
