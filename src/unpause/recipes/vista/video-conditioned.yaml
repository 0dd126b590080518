# Teaches recipe:video to continue up to three clean frames (Vista, phase 1).
model:
  _target_: unpause.recipes.vista.model.VideoDiffusion
  widths: [24, 64]
  given_frames: 3
  dynamics_weight: 1
  structure_weight: 0.1
  condition_dropout: 0.05
  noise_mean: 3
  sampling_steps: 4
  learning_rate: 2e-3
  spatial_rate: 0.8
data:
  _target_: unpause.recipes.clips.videos.VideoData
  folder: null # your videos or frames
  size: 24
  frames: 6
  batch_size: 4
  val_clips: 64
trainer:
  max_steps: 5600
  val_check_interval: 2800
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  gradient_clip_val: 0.3
stages: [fit, test]
ema: {decay: 0.99, evaluate: ema}
media: {every: 2800, test_batches: 1, fps: 5}
init:
  from: null
  hint: |-
    Train them:
      unpause train recipe:video -n video
    Then add init.from=runs/video to this command.
  ema: true
  # The embedding for clean frames starts as a copy of the one for noisy frames.
  copy: {network.embed_noise: network.embed_given}
