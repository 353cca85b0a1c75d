"""Turns a kernel config into a binary."""
