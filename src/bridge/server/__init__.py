"""One process: its ports, TLS, signals and start-up checks."""
