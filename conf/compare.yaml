defaults:
  - fit
  - _self_

# How many, counting up from `seed`.
seeds: 3
# Lists of towers to combine. By default AFN+, if both of its towers are there.
blends: null
