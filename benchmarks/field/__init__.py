"""The field suite: probabilistic forecasts of the panels that practitioners bring."""
