"""Losses. All have fixed shapes and mask missing labels by weight."""
