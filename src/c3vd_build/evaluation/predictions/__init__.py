"""Discovery and reading of prediction files. An ambiguous input raises an error that names the file."""
