"""What each job does. Only this package talks to Ray Train or knows the run folder."""
