"""Downloads models and adapters, and converts their pickled weights."""
