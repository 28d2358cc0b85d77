# A scripted agent stands in, so that this runs with no key and no Docker.
# For a real one, replace this whole file with:
#
#   harness: {kind: claude-code, model: claude-sonnet-5-6}
sandbox: {kind: fake}
harness:
  kind: fake
  flake_rate: 0.15
  script:
    - - exec: echo "- Fixed a bug." >> CHANGELOG.md
  with_skill:
    script:
      - - exec: printf '## Unreleased\n\n- Fixed a bug. (#42)\n' >> CHANGELOG.md
