"""The driver's side of `prepare`."""
