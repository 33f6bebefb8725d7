# @package _global_
train:
  epochs: 16
  patience: 2
  batch_size: null
  learning_rate: 0.002
  table_learning_rate: 0.01
  table_l2: null
  unseen_rate: 0.02
  label_weights: []
  average_weights: true
  precision: auto
