# Avazu's click log, from Kaggle. Its test file has no labels, so it serves `predict` only.
defaults:
  - synthetic
  - _self_

root: ???
layouts:
  - train: [train.csv]
  - train: [train.csv.gz]
  - train: [train]
  - train: [train.gz]
delimiter: ","
label: click
ignore: [id]
timestamps: [hour]
time_format: "%y%m%d%H"
paper_neurons: 1200
