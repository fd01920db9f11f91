"""The arithmetic under the layers, in the fastest or leanest form that we know."""
