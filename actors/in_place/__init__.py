"""A user's own shards, read where they lie. Nothing here writes beside them."""
