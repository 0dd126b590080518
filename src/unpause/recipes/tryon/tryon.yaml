# Dresses a person in the warped garment, with a U-Net and a composition mask (ShineOn, stage 2).
model:
  _target_: unpause.recipes.tryon.model.TryOn
  warp: null # a run of recipe:warp
  widths: [16, 16, 32, 64]
  learning_rate: 3e-3
data:
  _target_: unpause.recipes.tryon.data.TryOnData
  folder: null # your pairs
  loose: true # the figures' garments hang from the shoulders, and do not follow the pose map
  size: [48, 40]
  frames: 3
  batch_size: 4
trainer:
  max_steps: 1000
  val_check_interval: 500
  check_val_every_n_epoch: null
stages: [fit, test]
media: {every: 500, test_batches: 1, fps: 3}
