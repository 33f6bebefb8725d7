# @package _global_
# Cheng, Shen and Huang (AAAI 2020). The towers' side of it is in towers/paper_*.yaml.
defaults:
  - default
  - _self_

train:
  epochs: 20
  batch_size: 4096
  learning_rate: 0.001
  table_l2: 0.0
  unseen_rate: 0.0
  average_weights: false
data:
  past_rates: false
cluster:
  # This AFN costs ten times its DNN, so it is quicker to give each in turn all the CPUs.
  side_by_side: false
