"""What users declare, and the words that every other package shares."""
