"""From raw files to encoded, shuffled shards."""
