"""Prepares, trains, combines and evaluates: from raw logs to an exported model."""

from jobs.launch import launch_stage

if __name__ == "__main__":
    launch_stage("fit", lambda run: run.fit())
