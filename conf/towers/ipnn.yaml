# @package towers.ipnn
_target_: pipeline.models.ipnn.IPNN
embedding_dim: 16
init_std: 0.01
gain: 10
hidden: [256, 128]
dropout: 0.1
