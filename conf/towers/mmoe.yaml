# @package towers.mmoe
_target_: pipeline.models.mmoe.MMoE
embedding_dim: 16
init_std: 0.01
gain: 2
experts: 4
expert_hidden: [128]
hidden: [64]
dropout: 0.1
