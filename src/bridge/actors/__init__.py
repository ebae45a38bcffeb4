"""The actors of one instance. Read `messages.py` first."""
