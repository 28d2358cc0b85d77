"""The egress proxy: it enforces a sandbox's policy, brokers its secrets and meters its models."""
