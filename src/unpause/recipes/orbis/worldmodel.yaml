# A flow-matching transformer that predicts the next frame in a frozen tokenizer's latents (Orbis, stage 2).
model:
  _target_: unpause.recipes.orbis.model.WorldModel
  tokenizer: null # a run of recipe:tokenizer
  channels: 8
  context: 3
  width: 80
  depth: 2
  heads: 4
  context_dropout: 0.01
  sampling_steps: 4
  learning_rate: 2.5e-3
data:
  _target_: unpause.recipes.clips.videos.VideoData
  folder: null # your videos or frames
  size: 24
  frames: ${eval:'${model.context} + 1'}
  held_out_frames: ${eval:'${model.context} + 16'} # so that a long rollout is scored
  batch_size: 8
  val_clips: 64
trainer:
  max_steps: 4400
  val_check_interval: 2200
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  gradient_clip_val: 1
stages: [fit, test]
ema: {decay: 0.99, source: network, evaluate: ema}
media: {every: 2200, test_batches: 1, fps: 5}
