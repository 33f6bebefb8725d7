# @package towers.dcn
_target_: pipeline.models.dcn.DCN
embedding_dim: 16
init_std: 0.01
gain: 1
cross_layers: 3
hidden: [256, 128]
dropout: 0.1
