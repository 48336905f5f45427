"""``add``: a user's own model and config, as a step of a scenario."""
