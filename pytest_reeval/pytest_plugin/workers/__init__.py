"""Running under xdist, whose workers may share no files with their controller."""
