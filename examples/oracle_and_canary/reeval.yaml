# For real isolation, delete `sandbox`: the oracle and the canaries then run in Docker too.
sandbox: {kind: fake}
harness: {kind: claude-code, model: claude-sonnet-5-6}
