"""One file for each kind of target: its loss, checks, scores, decoding and prediction columns."""
