"""HTTP from this machine: streams, connections, the upstream proxy and trusted certificates."""
