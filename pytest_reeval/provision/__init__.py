"""From a declared environment to a sandbox that is ready for the agent."""
