"""What a run computes before it starts: its steps, its rate, and how it fits the machine."""
