"""The options of each subcommand. Nothing here imports JAX.

The docstrings are the ``--help`` text. Keep a field's on one line: tyro preserves line breaks.
"""
