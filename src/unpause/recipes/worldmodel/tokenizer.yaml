# A two-branch quantised tokenizer for video frames, trained against a discriminator (Orbis, stage 1).
model:
  _target_: unpause.recipes.worldmodel.tokenizer.Tokenizer
  patch: 4
  channels: 8
  codes: 256
  width: 64
  depth: 2
  learning_rate: 3e-3
data:
  _target_: unpause.recipes.clips.data.ClipData
  folder: null # your videos or frames
  size: 32
  frames: 1
  batch_size: 16
trainer:
  max_steps: 3000 # Lightning counts both optimizers, so this is 1500 steps
  val_check_interval: 500
  check_val_every_n_epoch: null
stages: [fit, test]
media: {every: 500, test_batches: 1}
