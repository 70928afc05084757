"""The dataset reader, and the frame, clip and triplet loaders that sample from it."""
