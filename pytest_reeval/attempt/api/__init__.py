"""What an eval calls: `c`, its turns, a sealed sandbox, and the matchers."""
