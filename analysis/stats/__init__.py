"""From records to figures, intervals and rankings."""
