defaults:
  - daily
  - _self_

registry: ???
keep_versions: 14
