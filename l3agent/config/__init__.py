"""The stock agent's config files, and the few options that are ours."""
