"""General-purpose code that does not depend on the dataset."""
