"""Building a cache: work units and the executors that run them."""
