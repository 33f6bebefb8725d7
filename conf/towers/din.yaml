# @package towers.din
_target_: pipeline.models.din.DIN
embedding_dim: 16
init_std: 0.01
gain: 2
pairs: ???
attention_dim: 32
hidden: [256, 128]
dropout: 0.1
