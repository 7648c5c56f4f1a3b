"""Ray, and the nodes that a command holds."""
