defaults:
  - fit
  - schema: prepared
  - _self_

# Each machine of the cluster.
node:
  workers: 8
  gpu_memory_gb: 80
  memory_gb: 1000
