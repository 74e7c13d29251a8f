"""Turns an objective's terms into weight updates."""
