"""Making caches: from text, and from other caches. It never imports `load`."""
