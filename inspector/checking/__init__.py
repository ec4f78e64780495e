"""`check`: comparing each stage's results with a reference."""
