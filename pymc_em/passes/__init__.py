"""Go over the rows of a term fast. Nothing here knows PyMC."""
