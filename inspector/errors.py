"""The errors that the package raises on purpose."""


class InspectorError(Exception):
    """The base class of every error that inspector raises on purpose."""
