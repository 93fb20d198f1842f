"""The sequence models: an embedding, an encoder and a head, and how they come to be built."""
