# Teaches recipe:video to continue up to three clean frames (Vista, phase 1).
model:
  _target_: unpause.recipes.video.model.VideoDiffusion
  widths: [24, 48]
  given_frames: 3
  dynamics_weight: 1
  structure_weight: 0.1
  condition_dropout: 0.05
  learning_rate: 3e-3
  spatial_rate: 0.5
data:
  _target_: unpause.recipes.clips.data.ClipData
  folder: null # your videos or frames
  size: 24
  frames: 6
  batch_size: 8
trainer:
  max_steps: 700
  val_check_interval: 350
  check_val_every_n_epoch: null
  gradient_clip_val: 0.3
stages: [fit, test]
ema: {decay: 0.99, evaluate: ema}
media: {every: 350, test_batches: 1, fps: 5}
init:
  from: null
  hint: |-
    Train them:
      unpause train recipe:video -n video
    Then add init.from=runs/video to this command.
  ema: true
  # The embedding for clean frames starts as a copy of the one for noisy frames.
  copy: {network.embed_noise: network.embed_given}
