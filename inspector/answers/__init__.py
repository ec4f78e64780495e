"""What a command prints: its text or its JSON document, and the commands to run next."""
