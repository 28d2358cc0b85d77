"""What users declare: environments and their parts, sandboxes, gateways and prices."""
