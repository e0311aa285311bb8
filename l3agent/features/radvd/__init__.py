"""Router advertisements, by radvd."""
