# The built-in log, until `train` names files.
train: null
valid: null
test: null
# For presets, which find their files below `root`.
layouts: []
delimiter: null
backslash_escapes: false
columns: []

label: null
weight: null
trials: null
group: null
date: null

categorical: []
hashed: []
numeric: []
buckets: []
lists: []
sequences: []
timestamps: []
vectors: []
ignore: []
trusted: []
past_rates: true
crosses: []
intersections: []
shared: []

split: auto
held_out_share: 0.1
negative_rate: 1.0
seed: 0
min_count: 2
max_vocabulary: 10000000
hash_above: 10000000
hash_rows: null
bucket_count: 32
list_separator: "|"
sequence_length: 50
time_format: null
time_zone: null
# For preset=paper: the paper sets this for each data set, and 1500 is Criteo's.
paper_neurons: 1500
synthetic:
  shape: small
  rows: 100000
  days: 10
