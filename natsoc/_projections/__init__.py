"""The projections layer. `runner.py` opens with how it works."""
