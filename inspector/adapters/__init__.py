"""One module for each library, with an adapter for each kind of thing that it makes."""
