# The agent is scripted, and conftest.py serves the judge's model, so no real money is spent.
sandbox: {kind: fake}
harness: {kind: fake, text: I renamed the variable.}
judge: {model: anthropic/house-judge}

# A model that has no public price needs one here, in dollars per million tokens.
prices:
  house-judge: {input: 3, output: 15}

budget: {attempts: 50, usd: 5, duration: 10m}

profiles:
  nightly:
    defaults: {runs: 200}
