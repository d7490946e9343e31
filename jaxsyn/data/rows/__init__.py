"""Conversion of table rows, in any supported layout, to conversations."""
