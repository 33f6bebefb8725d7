# @package towers.finalnet
_target_: pipeline.models.finalnet.FinalNet
embedding_dim: 16
init_std: 0.01
gain: 10
hidden: [256, 256]
dropout: 0.1
