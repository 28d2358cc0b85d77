"""Turns a declared environment into a sandbox that is ready for the agent."""
