"""The speed benchmark: every interface beside its peer."""
