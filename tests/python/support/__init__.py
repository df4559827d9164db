"""Oracles, sample generators and marks that the test files share."""
