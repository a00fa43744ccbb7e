"""The ``DataFormat`` protocol, the table of built-in formats, and one module or package each."""
