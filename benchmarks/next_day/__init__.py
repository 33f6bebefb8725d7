"""The next day's scores of afnplus and of its peers, on public logs."""
