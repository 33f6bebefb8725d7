# @package towers.opnn
_target_: pipeline.models.opnn.OPNN
embedding_dim: 16
init_std: 0.01
gain: 3
hidden: [256, 128]
dropout: 0.1
