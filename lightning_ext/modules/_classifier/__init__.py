"""The sequence models: embedding, encoder and head, and how they come to be built."""
