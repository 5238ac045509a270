"""From documents to one stream of tokens, cut into samples."""
