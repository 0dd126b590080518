# Bends a garment's product photo onto a person with a thin-plate spline (ShineOn, stage 1).
model:
  _target_: unpause.recipes.tryon.warp.Warp
  points: 5
  width: 32
  levels: 3
  learning_rate: 1e-3
data:
  _target_: unpause.recipes.tryon.data.TryOnData
  folder: null # your pairs
  loose: true # the figures' garments hang from the shoulders, and do not follow the pose map
  size: [48, 40]
  frames: 1
  batch_size: 12
trainer:
  max_steps: 2000
  val_check_interval: 1000
  check_val_every_n_epoch: null
stages: [fit, test]
media: {every: 1000, test_batches: 1, fps: 3}
