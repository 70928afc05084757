"""Upload of a dataset to the Hugging Face Hub.

`push.push` is the entry point. `plan` decides which files change and detects conflicts, `client` makes the requests
and retries them, and `session` configures the HTTP session for their duration.
"""
