# A scripted agent stands in, so that this runs with no key and no Docker: it follows the README.
# For a real one, replace this whole file with:
#
#   harness: {kind: claude-code, model: claude-sonnet-5-6}
sandbox: {kind: fake}
harness:
  kind: fake
  script:
    - - exec: sed -n 's/^    //p' README.md > hello.py
