"""Looking inside a loader: which samples, from which worker, in what time."""
