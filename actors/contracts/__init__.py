"""What crosses a boundary between processes, nodes or releases."""
