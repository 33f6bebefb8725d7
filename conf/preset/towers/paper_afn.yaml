embedding_dim: 10
log_neurons: ${data.paper_neurons}
log_tables: false
log_bound: null
hidden: [400, 400, 400]
dropout: 0.0
