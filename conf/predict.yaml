defaults:
  - job
  - _self_

model: ???
input: ???
output: ???
keep: []
delimiter: null
overwrite: false
