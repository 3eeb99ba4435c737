"""Support for other libraries. Each module imports its library, so nothing here is imported with mxgen."""
