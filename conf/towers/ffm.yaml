# @package towers.ffm
_target_: pipeline.models.ffm.FFM
embedding_dim: 4
init_std: 0.001
gain: 60
linear_gain: 30
