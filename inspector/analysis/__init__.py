"""Pure functions from a recording's facts to what they mean."""
