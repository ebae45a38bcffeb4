"""The subscription of this instance, and its traffic with other instances."""
