"""Facts about C3VD: its videos, releases, colonoscope and image modalities."""
