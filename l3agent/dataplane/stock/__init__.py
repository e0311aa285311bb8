"""Living beside the stock agent: taking its namespaces over, and handing them back."""
