"""The delivery audit: a pure function of the ids, sizes and workers that each rank noted."""
