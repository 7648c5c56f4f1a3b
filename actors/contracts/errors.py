"""The errors that reach users."""


class UsageError(Exception):
    """Bad usage or bad input. The message names the cause and the remedy; the command line exits with 2."""
