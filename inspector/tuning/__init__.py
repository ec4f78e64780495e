"""`tune`: the settings to try, and the search over them."""
