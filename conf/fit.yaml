defaults:
  - job
  - _self_
  - data: synthetic
  - towers: [afn, dnn]
  - preset: default

seed: 0

run:
  dir: null
  overwrite: false
