"""Starting, watching and ending a trial's ranks."""
