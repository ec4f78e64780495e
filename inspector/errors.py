"""The errors that the package raises on purpose."""


class InspectorError(Exception):
    """The base of our errors. The message names the cause."""
