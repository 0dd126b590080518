# Video diffusion from a first frame. It stands in for the pretrained model that Vista starts from.
model:
  _target_: unpause.recipes.vista.model.VideoDiffusion
  widths: [24, 64]
  condition_dropout: 0.05
  sampling_steps: 4
  learning_rate: 2.5e-3
data:
  _target_: unpause.recipes.clips.videos.VideoData
  folder: null # your videos or frames
  size: 24
  frames: 6
  batch_size: 4
  val_clips: 64
trainer:
  max_steps: 3000
  val_check_interval: 1500
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  gradient_clip_val: 0.3
stages: [fit, test]
ema: {decay: 0.99, evaluate: ema}
media: {every: 1500, test_batches: 1, fps: 5}
