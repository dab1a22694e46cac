"""One file for each kind of picture. matplotlib is imported only when one is drawn."""
