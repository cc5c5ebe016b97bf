"""The ``leapwatch`` command: ``main`` runs it, and ``progress`` says how far a live run is."""
