# @package towers.dnn
defaults:
  - _self_
  - optional /preset/towers@_here_: ${preset}_dnn

_target_: pipeline.models.dnn.DNN
embedding_dim: 16
init_std: 0.01
hidden: [256, 128]
dropout: 0.1
