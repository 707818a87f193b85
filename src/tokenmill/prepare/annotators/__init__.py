"""The annotators that come with tokenmill."""
