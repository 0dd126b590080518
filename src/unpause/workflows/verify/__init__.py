"""Compares a straight run with an interrupted one."""
