"""What pytest reports and prints about a run."""
