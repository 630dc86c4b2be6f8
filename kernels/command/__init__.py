"""The command that checks, times and tunes the kernels on the user's GPU. No engine imports it.

``layer`` is what the three subcommands know about a layer, and each ``*_layers`` module implements it for one family.
"""
