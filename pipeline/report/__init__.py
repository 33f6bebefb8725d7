"""Findings about a run, their charts, and the pages that hold them."""
