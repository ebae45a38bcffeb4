"""The endpoints of one user: admission, management and snapshots."""
