# Where on Earth does a town's name sound like it is? Riemannian flow matching, after PLONK.
model:
  _target_: unpause.recipes.geoloc.model.Geolocator
  method: riemannian   # or flow, diffusion
  name_size: 32        # a name's runs of letters are hashed into name_buckets vectors of this size
  name_buckets: 8192
  width: 96
  depth: 3
  expansion: 2         # of each block's MLP
  guidance: 2.0        # 0 samples the learned distribution; more gives bolder, less varied guesses
  sampling_steps: 16
  learning_rate: 5e-3
  examples:            # invented names, drawn on the map in media/
    - Obermarktheim
    - Ramnagarpur
    - Novokrasnoyarsk
    - Takayamashi
    - San Pedro del Rio
    - Maple Creek Heights
    - Xiangzhuang
    - Itaguaçu do Norte
    - Mbuyangwe
    - Sidi Ben Aïssa
    - Tanjungsarikulon

data:
  _target_: unpause.recipes.geoloc.data.Towns
  batch_size: 256

trainer:
  max_steps: 1600
  devices: 1
  val_check_interval: 400
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  log_every_n_steps: 20

stages: [fit, test]
checkpoint: {every: 3s}
ema: {decay: 0.99, evaluate: ema}
media: {every: 600, splits: [train, test], test_batches: 1}
