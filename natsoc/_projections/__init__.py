"""The projections layer: read models, checkpoints and waiting."""
