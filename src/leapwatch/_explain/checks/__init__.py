"""The parts of `check`: one file for each question that it asks of a model."""
