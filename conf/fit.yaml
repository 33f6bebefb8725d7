defaults:
  - job
  - cluster: local
  - _self_
  - data: synthetic
  - towers: [afn, dnn]
  - preset: default

objective: binary
seed: 0

run:
  dir: null
  overwrite: false
  checkpoint_seconds: 600

mlflow:
  uri: null
  experiment: afnplus
