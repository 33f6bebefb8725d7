# @package towers.nfm
_target_: pipeline.models.nfm.NFM
embedding_dim: 32
init_std: 0.01
gain: 10
linear_gain: 1
hidden: [256, 128]
dropout: 0.1
