"""Loading and saving the models of transformers with packed weights."""
