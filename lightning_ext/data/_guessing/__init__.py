"""Find a table's header, and the columns that hold the texts and the labels."""
