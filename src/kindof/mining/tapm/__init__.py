"""TAPM's soft labels: an autoencoder, densities of its errors, and class prototypes."""
