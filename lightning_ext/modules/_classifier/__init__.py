"""The classifiers: embedding, encoder and head, and how they come to be built."""
