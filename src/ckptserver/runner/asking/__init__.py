"""Asking a program to save: on a timer, and at an eviction."""
