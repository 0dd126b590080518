# Place your own photos, or anything else, from their embeddings:
#   unpause train recipe:geoloc-embeddings data.path=photos.npz model.embedding_size=768
# The paper's size is model.width=512 model.depth=12 model.expansion=4 data.batch_size=1024.
model:
  _target_: unpause.recipes.geoloc.model.Geolocator
  method: riemannian   # or flow, diffusion
  embedding_size: 768
  width: 128
  depth: 4
  expansion: 2
  guidance: 2.0
  sampling_steps: 32
  learning_rate: 2e-3

data:
  _target_: unpause.recipes.geoloc.data.Embeddings
  path: null           # numpy.savez(path, embeddings=(N, size), latitude=(N,), longitude=(N,)), in degrees
  batch_size: 256

trainer:
  max_steps: 5000
  val_check_interval: 1000
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0

stages: [fit, test]
ema: {decay: 0.99, evaluate: ema}
media: {splits: [test], test_batches: 1}
