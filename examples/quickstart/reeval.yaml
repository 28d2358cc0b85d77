# Fakes all round, so that this runs with no key and no Docker.
# For a real agent, delete `sandbox` and put these in place of the other two:
#
#   harness: {kind: claude-code, model: claude-sonnet-5-6}
#   judge: {model: anthropic/claude-haiku-5-5}
sandbox: {kind: fake}
judge: {model: {kind: fake-judge, score: 0.95}}
harness:
  kind: fake
  text: I wrote greet.py.
  files: {greet.py: "def greet(name):\n    return f'Hello, {name}!'\n"}
  with_skill:
    files: {greet.py: "def greet(name):\n    return f'Ahoy, {name}!'\n"}
