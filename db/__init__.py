"""Numbered SQL migrations, shipped as `bridge.db`. Those for `bridge dev` are in `sqlite/`."""
