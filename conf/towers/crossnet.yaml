# @package towers.crossnet
_target_: pipeline.models.crossnet.CrossNet
embedding_dim: 16
init_std: 0.01
gain: 30
cross_layers: 3
