"""The built-in loaders. Each file is what gets measured, and what a user takes away as a script."""
