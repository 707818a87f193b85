"""Making batches from caches. It never imports `prepare`."""
