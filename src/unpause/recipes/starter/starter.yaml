# A classifier for points on spirals. Any key can also be set on the command line, as in model.width=128.
model:                 # a LightningModule, and the arguments of its constructor
  _target_: unpause.recipes.starter.model.Classifier
  classes: ${data.arms}
  width: 64
  learning_rate: 3e-3

data:                  # a LightningDataModule
  _target_: unpause.recipes.starter.data.Spirals
  arms: 3
  batch_size: 64

trainer:               # arguments of Lightning's Trainer
  max_epochs: 10

stages: [fit, test]
checkpoint: {every: 1ep, monitor: val/loss}
media: {every: 64, splits: [val]}
