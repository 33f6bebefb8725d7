# @package towers.can
_target_: pipeline.models.can.CAN
embedding_dim: 16
init_std: 0.01
unit_gain: 3
pairs: ???
feed_dim: 16
unit: [8, 4]
orders: 3
independence: order
hidden: [256, 128]
dropout: 0.1
