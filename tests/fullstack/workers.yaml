# Two labs run side by side, with about the same amount of work.
- worker:
    - 'tests\.fullstack\.(test_ha|test_ops|test_routing\.Stock|test_segments|test_services\.Stock|test_stock_agent)'
- worker:
    - '^(?!tests\.fullstack\.(test_ha|test_ops|test_routing\.Stock|test_segments|test_services\.Stock|test_stock_agent))'
