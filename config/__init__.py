"""The arguments of a run, their parsing and their checks. Nothing here imports torch."""
