# Frappe (Baltrunas et al. 2015), as the three CSV files of the AFN paper's split.
defaults:
  - synthetic
  - _self_

root: ???
train: ${data.root}/train.csv
valid: ${data.root}/valid.csv
test: ${data.root}/test.csv
label: label
paper_neurons: 600
