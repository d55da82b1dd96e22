"""The Gluon kernel for a latent of 512 columns."""
