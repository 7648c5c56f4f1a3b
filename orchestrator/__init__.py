"""The driver: it turns a job into Ray tasks and trials, and keeps the record."""
