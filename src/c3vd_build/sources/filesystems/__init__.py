"""Read access to raw files in a directory, in a zip, on an HTTP server or in a Dataverse dataset."""
