"""Pure functions of records. Nothing here imports torch or Ray."""
