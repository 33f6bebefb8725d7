defaults:
  - job
  - cluster: local
  - _self_

model: ???
input: ???
output: ???
keep: []
delimiter: null
backslash_escapes: null
columns: []
overwrite: false
precision: fp32
