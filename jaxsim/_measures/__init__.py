"""One file for each family of measures. They build on `base`, which is all that the engine knows of them."""
