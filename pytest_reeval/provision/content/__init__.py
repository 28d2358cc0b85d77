"""The files, rules, skills and plugins that go into a sandbox."""
