"""What keeps a run alive and sound: a file for bad numbers, spikes, stalls and memory."""
