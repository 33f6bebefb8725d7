embedding_dim: 10
hidden: [400, 400, 400]
dropout: 0.2
