"""One attempt's life: the `c` fixture, its turns and its checks."""
