"""What a watched script's record shows."""
