"""From files to records, to examples, to batches."""
