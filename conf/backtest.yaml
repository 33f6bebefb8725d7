defaults:
  - daily
  - _self_

days: 5
