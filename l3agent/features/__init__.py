"""What `[agent] extensions` can turn on. Each is one `Feature`, in a module of its own."""
