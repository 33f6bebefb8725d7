# MovieLens tags (Harper and Konstan 2015): did this user give this movie this tag? In the AFN paper's split.
defaults:
  - synthetic
  - _self_

root: ???
layouts:
  - {train: [train.libsvm], valid: [valid.libsvm], test: [test.libsvm]}
  - {train: [ml-tag.train.libfm], valid: [ml-tag.validation.libfm], test: [ml-tag.test.libfm]}
  - {train: [train.csv], valid: [valid.csv], test: [test.csv]}
columns: [label, user_id, item_id, tag_id]
label: label
paper_neurons: 800
