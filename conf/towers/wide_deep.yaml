# @package towers.wide_deep
_target_: pipeline.models.wide_deep.WideDeep
embedding_dim: 16
init_std: 0.01
gain: 1
linear_gain: 1
hidden: [256, 128]
dropout: 0.1
