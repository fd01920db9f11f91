"""The network, and how its weights are read and written."""
