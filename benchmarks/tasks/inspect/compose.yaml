services:
  default:
    image: ${BENCHMARK_IMAGE}
    x-local: true
    command: tail -f /dev/null
    working_dir: /tmp
    network_mode: none
    stop_grace_period: 0s
