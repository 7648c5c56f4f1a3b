"""Settings, from flags, a job file or Python."""
