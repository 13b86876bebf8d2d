"""Fetching approved structure sets and their CTs from an archive, by query and retrieve."""
