# @package towers.afm
_target_: pipeline.models.afm.AFM
embedding_dim: 16
init_std: 0.001
gain: 300
linear_gain: 30
attention_dim: 16
dropout: 0.0
