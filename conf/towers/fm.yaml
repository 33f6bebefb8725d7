# @package towers.fm
_target_: pipeline.models.fm.FM
embedding_dim: 16
init_std: 0.001
gain: 30
linear_gain: 30
