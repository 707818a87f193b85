"""Reading ranges of files, on a disk or in a bucket, with every page checked."""
