defaults:
  - job
  - onnx
  - _self_

model: ???
output: ???
input: null
overwrite: false
