"""Flag definitions and error handling that the commands share."""
