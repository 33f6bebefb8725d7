# What `export` and `retrain` share.
onnx:
  tables: fp32
  keys: []
