# @package towers.ple
_target_: pipeline.models.ple.PLE
embedding_dim: 16
init_std: 0.01
gain: 2
experts: 1
levels: [128, 64]
hidden: [64]
dropout: 0.1
