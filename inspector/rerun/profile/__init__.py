"""`profile`: a compiled call and an eager one, measured side by side."""
