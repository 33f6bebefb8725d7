"""Towers: plain torch modules that map embeddings to logits."""
