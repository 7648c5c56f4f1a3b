"""What runs inside a watched script. It imports only the standard library, NumPy and torch, on Python 3.10 or later."""
