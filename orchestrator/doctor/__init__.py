"""`feedbench doctor`."""
