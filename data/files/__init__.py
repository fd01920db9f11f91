"""From a name to bytes and text: local and remote files, and the cache."""
