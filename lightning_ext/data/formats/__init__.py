"""From bytes, or objects in memory, to rows of cells."""
