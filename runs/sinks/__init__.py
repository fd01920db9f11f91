"""Where a run's metrics go. Only the first rank has sinks that are called."""
