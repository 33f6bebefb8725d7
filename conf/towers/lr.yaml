# @package towers.lr
_target_: pipeline.models.lr.LR
init_std: 0.0001
linear_gain: 100
