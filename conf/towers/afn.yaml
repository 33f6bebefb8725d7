# @package towers.afn
defaults:
  - _self_
  - optional /preset/towers@_here_: ${preset}_afn

_target_: pipeline.models.afn.AFN
embedding_dim: 16
init_std: 0.01
log_neurons: 24
log_tables: true
log_bound: 4.0
hidden: [256, 64]
dropout: 0.1
