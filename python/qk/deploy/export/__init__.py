"""Writing a model as a file that a runtime loads."""
