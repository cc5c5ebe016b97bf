"""How results are put to the user.

`Finding` and `Report` are what `check` and `diagnose` return. ``phrases`` writes numbers and
lists; ``text`` writes durations, and keeps users' names inert in a terminal, HTML or a plot.
``tables`` lays out tables, and ``strict_json`` writes JSON.
"""
