# @package towers.fm
_target_: pipeline.models.fm.FM
embedding_dim: 16
init_std: 0.0003
gain: 100
linear_gain: 30
