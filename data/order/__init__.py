"""Which examples each step gets. That depends on the seed, and on no layout."""
