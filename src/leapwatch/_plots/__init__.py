"""The ``plot_*`` functions: ``api`` selects the data, and each plot has a file that draws it."""
