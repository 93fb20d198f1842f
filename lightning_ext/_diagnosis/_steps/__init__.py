"""Tell a bad optimizer step from its neighbours, and find its rows and its line."""
