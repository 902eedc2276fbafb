"""An op's named intermediates, and the search for the line that made a NaN."""
