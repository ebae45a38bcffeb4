"""The wire contract, version 1: frames, codes and validation. No I/O."""
