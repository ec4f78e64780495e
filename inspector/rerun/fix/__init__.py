"""`fix`: edits of the user's source, each kept only if running it proves it."""
