# A two-branch quantised tokenizer for video frames, trained against a discriminator (Orbis, stage 1).
model:
  _target_: unpause.recipes.orbis.tokenizer.Tokenizer
  patch: 4
  channels: 8
  codes: 256
  width: 64
  depth: 4
  learning_rate: 6e-3
  betas: [0.9, 0.95]
  squared_weight: 3
  commitment_weight: 0.2
  entropy_weight: 0.003
  hybrid_start: 0.5
  continuous_share: 0.8
  adversarial_weight: 0.02
data:
  _target_: unpause.recipes.clips.videos.VideoData
  folder: null # your videos or frames
  size: 24
  frames: 1
  batch_size: 8
  val_clips: 128
trainer:
  max_steps: 6000 # Lightning counts both optimizers, so this is 3000 steps
  val_check_interval: 1000
  check_val_every_n_epoch: null
stages: [fit, test]
media: {every: 1000, test_batches: 1}
