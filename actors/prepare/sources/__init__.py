"""One module for each kind of source. Each splits a file into parts, and reads a part as rows."""
