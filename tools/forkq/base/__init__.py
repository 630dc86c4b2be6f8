"""What every other layer builds on: errors, limits, text, trees, syntax, transactions and git."""
