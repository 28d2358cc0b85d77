"""A model server that follows a script, in the wire formats that agents and judges speak."""
