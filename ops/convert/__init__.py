"""Converting layers: the options, the choice of formats, rounding and the report."""
