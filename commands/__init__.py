"""One module per verb: it calls the parts below and presents the result."""
