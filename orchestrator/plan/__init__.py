"""From a job's settings to its trials."""
