"""The agents, one file each, and the transcript that they share."""
