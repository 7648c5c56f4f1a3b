"""Running a plan's trials, and keeping their records."""
