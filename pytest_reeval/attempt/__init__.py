"""One attempt of an agent at an eval, from its admission to its record.

Imports point one way, from the top of this list down:

- `runner` runs the eval's body, `blame` decides whose fault a failure is, and `output` writes the
  record and the files.
- `api` is what an eval calls: `c`, its turns and the matchers.
- `conversation` takes the agent's turns, and `judging` asks the judge.
- `regrade` puts stored work in the agent's place.
- `state` holds what has happened so far. The other modules are its parts.
"""
