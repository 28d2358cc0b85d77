"""The pytest plugin: its options, and how evals are collected, run and reported."""

from pytest_reeval.pytest_plugin.compat.pytest_import_hook import limit_assert_rewriting

limit_assert_rewriting()
