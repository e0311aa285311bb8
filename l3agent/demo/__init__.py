"""A DVR router, built by the real code in throwaway namespaces."""
