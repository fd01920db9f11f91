"""Judging replies: the scoring functions, and greedy replies to the eval prompts."""
