# Teaches recipe:video-conditioned to follow actions, through adapters alone (Vista, phase 2).
model:
  _target_: unpause.recipes.vista.model.VideoDiffusion
  widths: [24, 64]
  given_frames: 3
  dynamics_weight: 1
  structure_weight: 0.1
  lora_rank: 16
  action_size: 2
  condition_dropout: 0.05
  noise_mean: 3.5
  sampling_steps: 4
  learning_rate: 7e-3
data:
  _target_: unpause.recipes.clips.videos.VideoData
  folder: null # your videos or frames
  size: 24
  frames: 6
  batch_size: 4
  val_clips: 64
  turns: 0.5 # so that the given frames do not tell where the camera will go
  action_size: ${model.action_size}
trainer:
  max_steps: 5000
  val_check_interval: 2500
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  gradient_clip_val: 0.3
stages: [fit, test]
ema: {decay: 0.99, evaluate: ema}
media: {every: 2500, test_batches: 1, fps: 5}
init:
  from: null
  hint: |-
    Train them:
      unpause train recipe:video -n video
      unpause train recipe:video-conditioned init.from=runs/video -n video-conditioned
    Then add init.from=runs/video-conditioned to this command.
  ema: true
  freeze: "*"
  unfreeze: ["*lora*", "*action*"]
