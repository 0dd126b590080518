# Video diffusion from a first frame. It stands in for the pretrained model that Vista starts from.
model:
  _target_: unpause.recipes.video.model.VideoDiffusion
  widths: [24, 48]
  condition_dropout: 0.05
  learning_rate: 4e-3
data:
  _target_: unpause.recipes.clips.data.ClipData
  folder: null # your videos or frames
  size: 24
  frames: 6
  batch_size: 8
trainer:
  max_steps: 800
  val_check_interval: 400
  check_val_every_n_epoch: null
  gradient_clip_val: 0.3
stages: [fit, test]
ema: {decay: 0.99, evaluate: ema}
media: {every: 400, test_batches: 1, fps: 5}
