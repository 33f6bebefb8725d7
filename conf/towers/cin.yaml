# @package towers.cin
_target_: pipeline.models.cin.CIN
embedding_dim: 16
init_std: 0.01
gain: 30
linear_gain: 30
maps: [32, 32]
