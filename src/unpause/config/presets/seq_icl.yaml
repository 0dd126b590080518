# train.py of berlino/seq_icl. The model's class lives in that file, so the file stays.
script:
  config_path: configs
  config_name: config
  model: train.SequenceLightningModule

torch: {tf32: true}

# The closing test is on the best checkpoint.
test_on: best

trainer:
  fast_dev_run: ${oc.select:debug}
