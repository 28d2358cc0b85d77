services:
  main:
    network_mode: none
    # Harbor's container ignores SIGTERM, so by default every teardown waits ten seconds.
    stop_grace_period: 0s
