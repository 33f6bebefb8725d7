"""Fits the blend of the trained towers."""

from jobs.launch import launch_stage

if __name__ == "__main__":
    launch_stage("combine", lambda run: run.combine())
