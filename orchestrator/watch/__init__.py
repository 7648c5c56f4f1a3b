"""`feedbench watch`. It needs no Ray."""
