"""How each tool runs a workload, and where it says what passed. Its files are in ../tasks."""
