"""ArviZ traces, out and in.

``export`` lays a `Recording` out as a trace. `read_groups` turns every source that a user may pass
into that trace's groups, and ``selection`` applies ``var_names`` and ``coords`` to them.
"""
