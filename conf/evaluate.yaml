defaults:
  - fit
  - _self_
