"""What every other package uses: errors, text for messages, data files, globs and token counts."""
