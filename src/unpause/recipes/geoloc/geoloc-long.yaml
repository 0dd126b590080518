# recipe:geoloc for a better score: more steps, more buckets, and a second loss that teaches the encoder geography.
model:
  _target_: unpause.recipes.geoloc.model.Geolocator
  name_buckets: 65536
  name_size: 48
  name_dropout: 0.75     # the share of a name's runs of letters that training hides
  region_weight: 1.0     # of the loss for telling the region from the name's embedding alone
  consensus_guesses: 128

data:
  _target_: unpause.recipes.geoloc.data.Towns
  batch_size: 256

trainer:
  max_steps: 6000
  devices: 1
  val_check_interval: 3000
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0

stages: [fit, test]
ema: {decay: 0.99, evaluate: ema}
media: {splits: [test], test_batches: 1}
