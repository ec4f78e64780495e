"""Operators: their schemas, what they write, and their functional forms."""
