# @package towers.fibinet
_target_: pipeline.models.fibinet.FiBiNET
embedding_dim: 8
init_std: 0.01
gain: 10
linear_gain: 1
reduction: 3
hidden: [256, 128]
dropout: 0.1
