"""feedbench's own loader: memory-mapped Arrow files, with whole batches gathered at once. It needs no Ray."""
