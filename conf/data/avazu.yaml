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
categorical: [C1, banner_pos, device_type, device_conn_type, C14, C15, C16, C17, C18, C19, C20, C21]
timestamps: [hour]
time_format: "%y%m%d%H"
paper_neurons: 1200
