"""`inspector run`: a program and the processes that it starts, each saved as it goes."""
