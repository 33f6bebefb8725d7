# @package towers.hofm
_target_: pipeline.models.hofm.HOFM
embedding_dim: 16
init_std: 0.001
gain: 70
linear_gain: 30
order: 3
