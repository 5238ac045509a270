"""Single-device models. Layers declare their sharding as data, for `parallel` to apply."""
