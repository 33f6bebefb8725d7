"""`retrain` and `models`: one day from a log to a gated version in a registry."""
