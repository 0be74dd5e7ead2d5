"""Clients import this to register the chip's Inductor backend. The emulator has none, so it registers nothing."""
