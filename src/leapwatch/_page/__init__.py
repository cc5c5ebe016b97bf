"""A report as one HTML file. ``document`` lays it out, and ``pictures`` draws each finding."""
