"""One process: its ports, TLS, signals and workers. Also the work of `bridge check` and `admin`."""
