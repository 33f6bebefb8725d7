"""The jobs. Each runs as `afnplus JOB` and as `python -m jobs.JOB`."""
