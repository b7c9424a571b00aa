"""The comparison with other CPU inference engines, behind scripts/compare_peers.py."""
