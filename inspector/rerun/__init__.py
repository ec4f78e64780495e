"""Running the user's code again, apart from their own state and caches."""
