"""Building small caches, and reading their attributes."""

import tokenmill


def build(source, out, **options):
    defaults = {"tokenizer": "bytes", "workers": 1, "progress": False}
    return tokenmill.build(source, out, **defaults | options)


def values(cache, name):
    return cache.attributes([name])[name].to_pylist()
