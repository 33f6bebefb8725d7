# @package towers.crossnet
_target_: pipeline.models.crossnet.CrossNet
embedding_dim: 16
init_std: 0.003
gain: 60
cross_layers: 3
