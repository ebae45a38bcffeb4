"""The wire contract, version 1: frames, codes and validation. It does no I/O."""
