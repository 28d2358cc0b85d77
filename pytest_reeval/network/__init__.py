"""HTTP from this machine: streams, connections, and its proxy and certificate settings."""
