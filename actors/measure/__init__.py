"""What a rank does: the timed loop, its steps and its clocks."""
