"""The formats that the server and the client share."""
