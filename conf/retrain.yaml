defaults:
  - daily
  - onnx
  - _self_

registry: ???
keep_versions: 14
export: false
