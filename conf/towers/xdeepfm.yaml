# @package towers.xdeepfm
_target_: pipeline.models.xdeepfm.XDeepFM
embedding_dim: 16
init_std: 0.01
gain: 3
linear_gain: 1
maps: [16, 16]
hidden: [256, 128]
dropout: 0.1
