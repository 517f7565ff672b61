"""The HTTP routes that read the store. app/serve.py joins them into one server."""
