# A flow-matching transformer that predicts the next frame in a frozen tokenizer's latents (Orbis, stage 2).
model:
  _target_: unpause.recipes.worldmodel.model.WorldModel
  tokenizer: null # a run of recipe:tokenizer
  channels: 8
  context: 3
  width: 64
  depth: 3
  heads: 2
  context_dropout: 0.02
  sampling_steps: 8
  learning_rate: 3e-3
data:
  _target_: unpause.recipes.clips.data.ClipData
  folder: null # your videos or frames
  size: 32
  frames: 6
  batch_size: 8
trainer:
  max_steps: 800
  val_check_interval: 400
  check_val_every_n_epoch: null
  gradient_clip_val: 1
stages: [fit, test]
ema: {decay: 0.99, source: network, evaluate: ema}
media: {every: 400, test_batches: 1, fps: 5}
