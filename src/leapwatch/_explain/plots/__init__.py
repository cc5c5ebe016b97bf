"""The drawing behind the ``plot_*`` functions, one file a plot."""
