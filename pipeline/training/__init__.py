"""Training one tower on sharded tables, with TorchRec and torch.distributed."""
