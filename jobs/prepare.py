"""Infers the schema, fits encoders and writes shuffled, sharded Parquet."""

from jobs.launch import launch_stage

if __name__ == "__main__":
    launch_stage("prepare", lambda run: run.prepare())
