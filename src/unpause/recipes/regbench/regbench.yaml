# Learn a new regular language from the examples in the context alone: RegBench, with n-gram heads.
model:
  _target_: unpause.recipes.regbench.model.InContextLearner
  backbone: ngram      # n-gram heads of the orders 1 to depth; or transformer, lstm
  ngram_heads: [0]     # inserts heads of these orders into any backbone, after its first ngram_after layers
  starts_after_separator: true  # so that heads match the first string's beginning like any other's
  width: 48
  depth: 5
  expansion: 2         # of each block's MLP
  learning_rate: 3e-3
  warmup: 0.02         # the share of all steps; then a cosine, down to final_rate times the rate

data:
  _target_: unpause.recipes.regbench.data.RegBench
  train_examples: 10000
  val_examples: 300
  test_examples: 500
  batch_size: 2        # an example has 376 tokens on average

trainer:
  max_epochs: 1
  devices: 1
  gradient_clip_val: 1.0
  val_check_interval: 0.5
  num_sanity_val_steps: 0

stages: [fit, test]
checkpoint: {every: 10s}
media: {splits: [val, test], test_batches: 1}
