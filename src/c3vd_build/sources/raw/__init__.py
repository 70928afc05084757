"""Raw C3VD data as a source: video discovery, file parsing and pose validation."""
