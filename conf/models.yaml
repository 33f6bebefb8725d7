defaults:
  - job
  - _self_

registry: ???
action: list
version: null
