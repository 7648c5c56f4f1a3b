"""Results as text, tables, files and a page."""
