"""The network and its objectives. Needs only torch and numpy."""
