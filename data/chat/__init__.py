"""From conversations and instructions to packed samples in which only replies are targets."""
