"""The tasks that turn sources into shards."""
