"""A relay through which one MonkeyCode user's endpoints find and message each other."""

__version__ = "0.2.0"
