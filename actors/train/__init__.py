"""The Ray Train worker, the processes that it forks, and the timed loop."""
