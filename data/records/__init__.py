"""From files to records: text, conversations and replies to compare."""
