"""Games from other libraries' environments. None of those libraries is imported here."""
