"""The one way to the wire."""
