address: null
workers: 1
gpus: false
side_by_side: true
sharding: auto
restarts: 3
triton: false
