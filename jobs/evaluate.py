"""Measures the towers and their blend, and exports the model."""

from jobs.launch import launch_stage

if __name__ == "__main__":
    launch_stage("evaluate", lambda run: run.evaluate())
