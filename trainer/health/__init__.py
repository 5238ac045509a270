"""`myelin doctor`: the checks of a node, and of the devices of an allocation together."""
