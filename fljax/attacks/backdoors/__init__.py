"""Attacks that plant a trigger, and the ways to train one."""
