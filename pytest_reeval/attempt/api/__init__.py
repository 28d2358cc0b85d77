"""What an eval calls: `c`, its turns, and the matchers."""
