"""Reading the text that torch prints into the model. Nothing here imports torch or runs text."""
