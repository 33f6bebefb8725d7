# @package towers.dcnv2
_target_: pipeline.models.dcnv2.DCNv2
embedding_dim: 16
init_std: 0.01
gain: 10
cross_layers: 3
rank: null
hidden: [256, 128]
dropout: 0.1
