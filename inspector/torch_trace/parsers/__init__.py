"""Parsers of the text that torch prints. None of them runs that text."""
