"""From records to token ids, and the cache that keeps them."""
