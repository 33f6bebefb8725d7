# The built-in log, until `train` names files.
train: null
valid: null
test: null
label: null
categorical: []
numeric: []
ignore: []
delimiter: null
held_out_share: 0.1
seed: 0
min_count: 2
max_vocabulary: 10000000
# For preset=paper: the paper sets this for each data set, and 1500 is Criteo's.
paper_neurons: 1500
synthetic:
  shape: small
  rows: 100000
