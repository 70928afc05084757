"""Fake Dataverse archive and Hugging Face Hub, as loopback HTTP servers."""
