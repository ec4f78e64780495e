"""What we use of torch that is not its public API."""
