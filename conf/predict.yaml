defaults:
  - job
  - _self_

model: ???
input: ???
output: ???
keep: []
delimiter: null
columns: []
overwrite: false
