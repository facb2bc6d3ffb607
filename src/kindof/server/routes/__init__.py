"""The HTTP API, with one router for each view of the web page."""
