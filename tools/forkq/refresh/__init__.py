"""``forkq refresh``: carrying a series to another release, and renumbering one in place."""
